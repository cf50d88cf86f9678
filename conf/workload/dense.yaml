# One dense layer. DenseSchema in schema.py holds the keys and their defaults.
defaults:
  - /layerbench_schema/dense@_here_
