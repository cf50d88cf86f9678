# Not in conf/, so that both commits of `make regress` are asked the same cases.
description: The project's own implementations, few enough to repeat for every pull request
axes:
  workload.batch_size: 16
  workload.seq_length: 64
  workload.hidden_size: 128
  timing.budget_s: 0.15
impls:
  - {impl: cuda, graph: true, only: gpu}
  - {impl: cudnn, algo: standard, graph: true, only: gpu}
  - {impl: scan, graph: true, only: gpu}
  - {impl: scan, only: cpu}
  - {impl: numpy, only: cpu}
rows:
  - {workload.cell: lstm, mode: [forward, train_step]}
  - {workload.cell: gru, mode: forward_backward}
  - workload.cell: gru
    impls:
      - {impl: scan, fusion: [none, sequence], graph: true, only: gpu}
      - {impl: scan, fusion: [none, sequence], only: cpu}
