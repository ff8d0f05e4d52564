# What does BatchNorm give a VGG?
defaults:
  - override /model: vgg11
  - override /dataset: cifar10

model:
  head: small
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.norm: true,false
      seed: 1,2
