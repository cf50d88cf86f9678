description: The GPU's speedup over NumPy by size, with and without transfers
impls:
  - numpy
  - {impl: cudnn, transfers: [none, pinned, pageable], graph: true}
rows:
  - {workload: matmul, workload.m: 32, workload.n: 32, workload.k: 32}
  - {workload: matmul, workload.m: 128, workload.n: 128, workload.k: 128}
  - {workload: matmul, workload.m: 512, workload.n: 512, workload.k: 512}
  - {workload: matmul, workload.m: 2048, workload.n: 2048, workload.k: 2048}
  - workload: conv
    workload.batch_size: 4
    workload.height: [8, 32, 128]
    workload.channels: 32
    workload.filters: 32
    workload.padding: 1
