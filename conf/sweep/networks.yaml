description: Training mnist_cnn and running blur_mlp, at a small and a large batch
axes:
  dtype: tf32
  timing.kind: throughput
impls:
  - {impl: cuda, graph: true}
  - {impl: cudnn, exhaustive_search: true, graph: true}
  - jax
  - keras
  - {impl: torch, compile: [false, true], graph: true, only: gpu}
  - {impl: torch, only: cpu}
rows:
  - {workload: mnist_cnn, mode: train_step, workload.batch_size: [32, 1024]}
  - {workload: blur_mlp, mode: forward, workload.batch_size: [1, 262144]}
