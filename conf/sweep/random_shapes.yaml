# Drawn by numpy.random.default_rng(0), in this order for each row: a cell, one direction or two, and then, log-uniform,
# a length from 20 to 1,000, a batch from 1 to 256 and a hidden size from 50 to 1,000.
description: Ten shapes that no kernel was tuned for, in the 16-bit types
axes:
  dtype: [fp16, bf16]
  mode: [forward, forward_backward]
impls:
  - auto
  - {impl: cudnn, algo: best, graph: true}
rows:
  - workload: {cell: tanh, bidirectional: true, seq_length: 57, batch_size: 1, hidden_size: 53}
  - workload: {cell: lstm, bidirectional: true, seq_length: 711, batch_size: 29, hidden_size: 445}
  - workload: {cell: relu, bidirectional: true, seq_length: 776, batch_size: 92, hidden_size: 50}
  - workload: {cell: gru, bidirectional: true, seq_length: 23, batch_size: 57, hidden_size: 85}
  - workload: {cell: lstm, bidirectional: true, seq_length: 166, batch_size: 5, hidden_size: 177}
  - workload: {cell: gru, bidirectional: false, seq_length: 33, batch_size: 41, hidden_size: 348}
  - workload: {cell: gru, bidirectional: true, seq_length: 90, batch_size: 252, hidden_size: 944}
  - workload: {cell: gru, bidirectional: true, seq_length: 255, batch_size: 45, hidden_size: 160}
  - workload: {cell: tanh, bidirectional: false, seq_length: 336, batch_size: 18, hidden_size: 127}
  - workload: {cell: gru, bidirectional: false, seq_length: 649, batch_size: 178, hidden_size: 146}
