# Keras layers under tf.function. Option: xla.
defaults:
  - /layerbench_schema/tensorflow@_here_
  - _self_

_target_: layerbench.impls.tensorflow.TensorFlow
frameworks: {gpu: tensorflow, cpu: tensorflow}
