defaults: [deepbench_rnn, _self_]
axes: {dtype: fp16}
impls: [{impl: cuda, graph: true}, {impl: cudnn, algo: best, graph: true}]
