description: Our naive, tiled and tensor-core matmul and convolution, beside cuDNN
axes:
  dtype: [tf32, fp16]
  timing.kind: throughput
impls:
  - {impl: cuda, kernel: [naive, tiled, tensor_core], graph: true}
  - {impl: cudnn, exhaustive_search: true, graph: true}
rows:
  - {workload: matmul, workload.m: 2048, workload.n: 2048, workload.k: 2048}
  - workload: conv
    workload.batch_size: 32
    workload.height: 28
    workload.channels: 128
    workload.filters: 128
    workload.padding: 1
