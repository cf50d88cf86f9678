# TensorFlow has a part of its own, since few environments can run it on a GPU.
defaults: [gru_table, _self_]
rows:
  - workload.bidirectional: true
    impls: [cudnn, {impl: scan, fusion: gates}, jax, torch]
  - workload.bidirectional: false
    impls: [{impl: cudnn, stepwise: [false, true]}, {impl: scan, fusion: [gates, none]}, jax, torch]
