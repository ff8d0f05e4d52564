defaults:
  - override /augment@_global_.augment: crop_flip

_target_: ddp_suite.data.cifar10
mirrors:
  - https://www.cs.toronto.edu/~kriz
checksum: c58f30108f718f92721af3b95e74349a
