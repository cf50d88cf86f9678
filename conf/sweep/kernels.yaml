description: The kernel grid, 13 shapes in four types and two modes
axes:
  workload.cell: lstm
  workload.seq_length: 256
  dtype: [fp16, bf16, tf32, fp32]
  mode: [forward, forward_backward]
impls:
  - auto
  - {impl: cudnn, algo: [best, standard], graph: true}
  - torch
  - {impl: torch, graph: true, only: gpu}
rows:
  - workload.cell: gru
    workload.seq_length: 50
    workload.batch_size: 50
    workload.input_size: 512
    workload.hidden_size: 1024
    workload.bidirectional: [false, true]
  - {workload.batch_size: 1, workload.hidden_size: 256}
  - {workload.batch_size: 16, workload.hidden_size: [64, 128, 256, 512, 1024]}
  - {workload.batch_size: 64, workload.hidden_size: [256, 512, 1024]}
  - {workload.cell: gru, workload.batch_size: 16, workload.hidden_size: [256, 512]}
