# One matrix product. MatMulSchema in schema.py holds the keys and their defaults.
defaults:
  - /layerbench_schema/matmul@_here_
