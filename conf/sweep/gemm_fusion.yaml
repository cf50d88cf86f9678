description: What each level of fusion is worth to a step-by-step GRU
axes:
  workload.cell: gru
  workload.seq_length: 50
  workload.batch_size: 50
  workload.input_size: 512
  workload.hidden_size: 1024
  mode: [forward, forward_backward]
impls:
  - {impl: scan, fusion: [none, gates, sequence, full]}
  - {impl: scan, fusion: [none, gates, sequence, full], graph: true, only: gpu}
  - {impl: cudnn, graph: [false, true]}
