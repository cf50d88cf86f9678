# A model file's architecture. FileSchema in schema.py holds the keys and their defaults.
defaults:
  - /layerbench_schema/file@_here_
