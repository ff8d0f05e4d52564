# ResNet-18 with the small stem on Tiny ImageNet. Set dataset.root.
defaults:
  - override /model: resnet18
  - override /dataset: tiny_imagenet
  - override /augment: resized_crop
  - override /optimizer: sgd
  - override /scheduler: step

model:
  stem: small
dataset:
  image_size: 64
  val_fraction: 0.2
optimizer:
  lr: 0.1
  momentum: 0.9
  weight_decay: 1.0e-4
scheduler:
  step_epochs: 30
  gamma: 0.1
trainer:
  epochs: 100
  batch_size_per_rank: 32
