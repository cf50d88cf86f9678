# jit and lax.scan. Options: unroll, graph.
defaults:
  - /layerbench_schema/jax@_here_
  - _self_

_target_: layerbench.impls.jax.Jax
frameworks: {gpu: jax, cpu: jax}
