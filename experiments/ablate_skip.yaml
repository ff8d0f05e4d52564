# What do skip connections give a ResNet? Both sides start from the same kind of initialisation.
defaults:
  - override /model: resnet34
  - override /dataset: cifar10

model:
  stem: small
  zero_init_residual: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.skip: true,false
      seed: 1,2
