# One stack of recurrent layers. RnnSchema in schema.py holds the keys and their defaults.
defaults:
  - /layerbench_schema/rnn@_here_
