defaults: [seq_length, _self_]
# cuDNN's fastest type. The part `kernels` has the others.
axes: {mode: forward_backward, dtype: fp16}
impls:
  - {impl: cuda, graph: true}
  - {impl: cudnn, algo: best, graph: true}
  - {impl: jax, unroll: [1, 8]}
  - {impl: torch, graph: true}
