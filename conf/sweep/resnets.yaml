description: ResNet-18, ResNet-50 and U-Net in fp16, in inference and in training
axes:
  dtype: fp16
  timing.kind: throughput
impls:
  - {impl: auto, graph: true}
  - {impl: cudnn, exhaustive_search: true, graph: true}
  - jax
  - {impl: jax, graph: true, only: gpu}
  - {impl: torch, compile: [false, true], graph: true, only: gpu}
  - {impl: torch, only: cpu}
rows:
  - {workload: [resnet18, resnet50], mode: forward, workload.batch_size: [1, 64]}
  - {workload: [resnet18, resnet50], mode: train_step, workload.batch_size: 64}
  - {workload: unet, mode: forward, workload.batch_size: [1, 16]}
  - {workload: unet, mode: train_step, workload.batch_size: 16}
