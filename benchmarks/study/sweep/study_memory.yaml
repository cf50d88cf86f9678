defaults: [memory, _self_]
axes: {mode: train_step}
impls: [cuda, {impl: cudnn, algo: [standard, persist_static]}, jax, torch]
