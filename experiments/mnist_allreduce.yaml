# Data parallelism at its plainest: gradients are all-reduced after backward. Serial with backend.nproc=1.
defaults:
  - override /model: mnist_cnn
  - override /dataset: mnist
  - override /augment: none
  - override /optimizer: sgd
  - override /scheduler: constant
  - override /sync: allreduce

optimizer:
  lr: 0.01
  momentum: 0.0
  weight_decay: 0.0
trainer:
  epochs: 10
  batch_size: 64
