description: Speedup by sequence length, for LSTM and GRU
axes:
  workload.cell: [lstm, gru]
  workload.seq_length: [16, 64, 256, 1024]
  workload.batch_size: 16
  workload.hidden_size: 256
  mode: [forward, forward_backward]
