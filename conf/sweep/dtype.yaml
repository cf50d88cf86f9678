description: Time and error in each type, for mnist_cnn or the workload that you name
axes:
  workload: mnist_cnn
  workload.batch_size: 1024
  dtype: [fp64, fp32, tf32, bf16, fp16]
  timing.kind: throughput
impls:
  - {impl: cuda, graph: true}
  - {impl: cudnn, graph: true}
  - {impl: torch, graph: true, only: gpu}
  - {impl: torch, only: cpu}
