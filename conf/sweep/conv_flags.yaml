description: Time against cuDNN's workspace limit, and what each of its flags costs
axes:
  timing.kind: throughput
rows:
  - workload: conv
    workload.batch_size: 32
    workload.height: 28
    workload.channels: 128
    workload.filters: 128
    workload.kernel_size: 5
    workload.padding: 2
    mode: forward_backward
    impls:
      - {impl: cudnn, workspace_limit_mb: [0, 16, 256, 4096], exhaustive_search: [false, true], graph: true}
      - {impl: cudnn, deterministic: true, graph: true}
  - workload: blur_mlp
    workload.batch_size: 4096
    mode: train_step
    impls:
      - {impl: cudnn, batchnorm_spatial_persistent: [false, true], graph: true}
