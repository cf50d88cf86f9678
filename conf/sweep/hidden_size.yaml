description: Speedup by hidden size, for LSTM and GRU
axes:
  workload.cell: [lstm, gru]
  workload.seq_length: 128
  workload.batch_size: 16
  workload.hidden_size: [64, 128, 256, 512, 1024]
  mode: [forward, forward_backward]
