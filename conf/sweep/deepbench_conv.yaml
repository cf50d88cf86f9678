# DeepBench gives widths first, and our pairs are [down, across]. Its convolutions add no bias.
defaults: [table, _self_]
description: sweep=table for DeepBench's convolutions
axes: {workload: conv, workload.bias: false}
columns:
  batch_size: "n"
  height: h
  width: w
  channels: c
  filters: k
  kernel_size: [filter_h, filter_w]
  stride: [stride_h, stride_w]
  padding: [pad_h, pad_w]
