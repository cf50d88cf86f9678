# The main variants of the main implementations, measured when neither the command line nor the sweep names any.
entrants:
  - {impl: cuda, graph: true}
  - {impl: cudnn, algo: best, graph: true, only: recurrent}
  - {impl: cudnn, exhaustive_search: true, graph: true, only: feedforward}
  - {impl: cudnn, algo: standard}
  - {impl: scan, graph: true, only: [recurrent, gpu]}
  - {impl: scan, only: [recurrent, cpu]}
  - {impl: tensorflow, xla: [false, true]}
  - jax
  - {impl: jax, unroll: 8, only: [recurrent, gpu]}
  - {impl: jax, graph: true, only: [convolutional, gpu]}
  - torch
  - {impl: torch, graph: true, only: gpu}
  - {impl: torch, compile: true, graph: true, only: [feedforward, gpu]}
  - numpy
