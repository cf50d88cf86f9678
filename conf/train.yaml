defaults:
  - layerbench_schema/train@_here_
  - _self_
  - task: adding
