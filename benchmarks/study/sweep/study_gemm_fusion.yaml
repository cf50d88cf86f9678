# With the GRU table's rivals under a CUDA graph, where the host's launches cannot decide the result.
defaults: [gemm_fusion, _self_]
rows:
  - impls:
      - {impl: scan, fusion: [none, gates, sequence, full], graph: [false, true]}
      - {impl: cudnn, stepwise: [false, true], graph: true}
  - workload.bidirectional: true
    impls: [{impl: cudnn, graph: true}, {impl: scan, fusion: gates, graph: true}]
