# cuDNN's RNN calls. Options: algo, stepwise, graph.
defaults:
  - /layerbench_schema/cudnn@_here_
  - _self_

_target_: layerbench.impls.cudnn.Cudnn
frameworks: {gpu: cupy}
