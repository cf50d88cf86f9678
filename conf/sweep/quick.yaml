description: A first look at every implementation, small enough for a laptop
axes:
  workload.batch_size: 16
  workload.seq_length: 64
  workload.hidden_size: 128
  timing.processes: 1
  timing.budget_s: 0.25
impls:
  - {impl: cuda, graph: true}
  - {impl: cudnn, algo: best, graph: true}
  - {impl: scan, graph: true, only: gpu}
  - {impl: scan, only: cpu}
  - tensorflow
  - jax
  - torch
  - numpy
rows:
  - {workload.cell: [lstm, gru], workload.seq_length: [16, 64, 256]}
  - {workload.cell: lstm, workload.hidden_size: [32, 512]}
  - {workload.cell: lstm, mode: forward_backward}
  - workload.cell: gru
    impls:
      - {impl: scan, fusion: [none, gates, sequence], graph: true, only: gpu}
      - {impl: scan, fusion: [none, gates, sequence], only: cpu}
  - workload.cell: lstm
    workload.hidden_size: [32, 128, 512]
    impls:
      - {impl: cudnn, algo: [standard, persist_static, persist_small_h], graph: true, only: gpu}
