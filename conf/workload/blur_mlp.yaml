# A deep, narrow MLP. BlurMlpSchema in schema.py holds the keys and their defaults.
defaults:
  - /layerbench_schema/blur_mlp@_here_
