# The standard ResNet-50 on all of CIFAR-10 with a large batch: a workload for comparing machines.
defaults:
  - override /model: resnet50
  - override /dataset: cifar10
  - override /augment: crop_flip
  - override /optimizer: sgd
  - override /scheduler: constant

dataset:
  val_fraction: 0
optimizer:
  lr: 0.01
  momentum: 0.9
  weight_decay: 1.0e-5
trainer:
  epochs: 100
  batch_size_per_rank: 1024
  eval_split: test
  eval_at_start: true
  eval_every_epochs: 10
