# The classic 90-epoch ImageNet recipe, on all of train; the official val is the test set. Set dataset.root.
defaults:
  - override /model: resnet50
  - override /dataset: imagenet
  - override /augment: resized_crop
  - override /optimizer: sgd
  - override /scheduler: step

dataset:
  image_size: 224
  val_fraction: 0
optimizer:
  lr: 0.1
  momentum: 0.9
  weight_decay: 1.0e-4
scheduler:
  step_epochs: 30
  gamma: 0.1
trainer:
  epochs: 90
  batch_size: 256
  eval_split: test
