description: Compile seconds and samples a second over 500 batches of a large GRU
axes:
  workload.cell: gru
  workload.seq_length: 50
  workload.batch_size: 50
  workload.input_size: 512
  workload.hidden_size: 1024
  mode: [forward, forward_backward]
  timing.kind: throughput
  timing.steps: 500
  timing.timeout_s: 900
rows:
  - workload.bidirectional: true
    impls: [cudnn, {impl: scan, fusion: gates}, tensorflow, jax, torch]
  - workload.bidirectional: false
    impls:
      - {impl: cudnn, stepwise: [false, true]}
      - {impl: scan, fusion: [gates, none]}
      - tensorflow
      - jax
      - torch
