# CIFAR-10 in minutes on a CPU. The settings were chosen on the validation split.
defaults:
  - override /model: quick_cnn
  - override /dataset: cifar10
  - override /augment: crop_flip
  - override /optimizer: muon
  - override /scheduler: linear

model:
  width: 48
  mirror: true
dataset:
  val_fraction: 0.04
augment:
  padding: 1
  flip: alternate
loss:
  label_smoothing: 0.2
optimizer:
  lr: 0.014
  momentum: 0.6
  weight_decay: 0.1
  ns_steps: 3
  kernel_rms: 0.04
trainer:
  epochs: 12
  batch_size: 256
  progressive_resize: [0.8125, 0.8125, 1]  # 26, 26 and 32 px.
