# For each layer, the fastest of cuda, cudnn and scan that verifies. Option: graph.
defaults:
  - /layerbench_schema/auto@_here_
  - _self_

_target_: layerbench.impls.auto.Auto
frameworks: {gpu: cupy}
