# The plain formulas.
defaults:
  - /layerbench_schema/numpy@_here_
  - _self_

_target_: layerbench.impls.numpy.Numpy
frameworks: {cpu: numpy}
