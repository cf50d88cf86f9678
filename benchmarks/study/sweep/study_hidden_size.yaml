defaults: [hidden_size, _self_]
axes: {mode: forward_backward}
impls:
  - {impl: cuda, graph: true}
  - {impl: cudnn, algo: best, graph: true}
  - {impl: jax, unroll: [1, 8]}
  - {impl: torch, graph: true}
