defaults: [hidden_size, _self_]
# cuDNN's best type, so the hardest test of ours.
axes: {mode: forward_backward, dtype: fp16}
impls:
  - {impl: cuda, graph: true}
  - {impl: cudnn, algo: best, graph: true}
  - {impl: jax, unroll: [1, 8]}
  - {impl: torch, graph: true}
