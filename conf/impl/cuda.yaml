# Our own persistent kernels. Options: graph, clusters.
defaults:
  - /layerbench_schema/cuda@_here_
  - _self_

_target_: layerbench.impls.cuda.Cuda
frameworks: {gpu: cupy}
