defaults: [deepbench_conv, _self_]
axes: {dtype: fp16, timing.kind: throughput}
impls: [{impl: cuda, graph: true}, {impl: cudnn, exhaustive_search: true, graph: true}, {impl: torch, graph: true}]
