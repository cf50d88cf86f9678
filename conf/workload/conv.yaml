# One 2-D convolution. ConvSchema in schema.py holds the keys and their defaults.
defaults:
  - /layerbench_schema/conv@_here_
