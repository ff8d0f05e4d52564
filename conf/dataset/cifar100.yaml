defaults:
  - override /augment@_global_.augment: crop_flip

_target_: ddp_suite.data.cifar100
mirrors:
  - https://www.cs.toronto.edu/~kriz
checksum: eb9058c3a382ffc7106e4002c42a8d85
