# DeepBench's C = A B is column-major. The same bytes, read row-major as ours are, make Cᵀ = Bᵀ Aᵀ: so m and n change
# places, and so do the transposes.
defaults: [table, _self_]
description: sweep=table for DeepBench's matrix products
axes: {workload: matmul}
columns: {m: "n", "n": m, transpose_a: b_t, transpose_b: a_t}
