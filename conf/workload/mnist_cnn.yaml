# A small CNN for digits. MnistCnnSchema in schema.py holds the keys and their defaults.
defaults:
  - /layerbench_schema/mnist_cnn@_here_
