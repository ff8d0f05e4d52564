defaults:
  - override /augment: resized_crop

_target_: ddp_suite.data.tiny_imagenet
