# DeepBench's RNNs have no input projection, and its "vanilla" is the ReLU cell.
defaults: [table, _self_]
description: sweep=table for DeepBench's RNNs
axes: {workload: rnn, workload.skip_input: true}
columns: {hidden_size: hidden, batch_size: batch, seq_length: timesteps}
words: {cell: {vanilla: relu}}
