# One time step after another. Options: fusion, graph.
defaults:
  - /layerbench_schema/scan@_here_
  - _self_

_target_: layerbench.impls.scan.Scan
frameworks: {gpu: cupy, cpu: numpy}
