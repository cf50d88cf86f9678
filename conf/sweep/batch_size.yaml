description: Time and samples a second by batch size, for mnist_cnn or the workload that you name
axes:
  workload: mnist_cnn
  workload.batch_size: [1, 16, 256, 4096]
  timing.kind: throughput
impls:
  - {impl: cuda, graph: true}
  - {impl: cudnn, graph: true}
  - jax
  - {impl: torch, graph: true, only: gpu}
  - {impl: torch, only: cpu}
