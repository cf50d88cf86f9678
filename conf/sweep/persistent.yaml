description: cuDNN's four algorithms by hidden size, up to where the persistent ones stop fitting
axes:
  workload.cell: lstm
  workload.seq_length: 256
  workload.batch_size: 16
  workload.hidden_size: [64, 128, 256, 512, 1024, 2048]
  dtype: [fp16, fp32]
impls:
  - {impl: cudnn, algo: [standard, persist_static, persist_dynamic, persist_small_h], graph: true}
