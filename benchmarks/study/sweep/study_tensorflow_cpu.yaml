axes:
  device: cpu
  workload.seq_length: 64
  workload.batch_size: 16
  mode: [forward, train_step]
impls: [scan, {impl: tensorflow, xla: [false, true]}]
rows:
  - {workload.cell: lstm, workload.hidden_size: [32, 128, 512]}
  - {workload.cell: gru, workload.hidden_size: 128}
