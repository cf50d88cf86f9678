description: Memory by hidden size, in inference and in training
axes:
  workload.cell: lstm
  workload.seq_length: 128
  workload.batch_size: 64
  workload.hidden_size: [64, 128, 256, 512, 1024]
  mode: [forward, train_step]
impls:
  - cuda
  - {impl: cudnn, algo: [standard, persist_static]}
  - scan
  - tensorflow
  - jax
  - torch
