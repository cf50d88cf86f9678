defaults: [memory, _self_]
# tf32 is stored as fp32 is.
axes: {mode: train_step, dtype: tf32}
impls: [cuda, {impl: cudnn, algo: [standard, persist_static]}, jax, torch]
