axes:
  workload.seq_length: 128
  workload.batch_size: 16
  workload.hidden_size: 256
  mode: train_step
impls:
  - {impl: cuda, graph: true}
  # The fastest algorithm is not always the smallest.
  - {impl: cudnn, algo: [best, standard], graph: true}
  - {impl: tensorflow, xla: [false, true]}
rows:
  - {workload.cell: [lstm, gru], workload.seq_length: [16, 128, 1024]}
  - {workload.cell: lstm, workload.hidden_size: [64, 1024]}
