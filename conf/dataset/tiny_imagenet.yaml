defaults:
  - override /augment@_global_.augment: resized_crop

_target_: ddp_suite.data.tiny_imagenet
