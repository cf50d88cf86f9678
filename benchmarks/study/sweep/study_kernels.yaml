defaults: [kernels, _self_]
impls: [auto, {impl: cudnn, algo: best, graph: true}]
