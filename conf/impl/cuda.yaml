# Our own kernels. CudaSchema in schema.py holds the options.
defaults:
  - /layerbench_schema/cuda@_here_
  - _self_

_target_: layerbench.impls.cuda.Cuda
frameworks: {gpu: cupy}
