# cuDNN, called directly. CudnnSchema in schema.py holds the options.
defaults:
  - /layerbench_schema/cudnn@_here_
  - _self_

_target_: layerbench.impls.cudnn.Cudnn
frameworks: {gpu: cupy}
