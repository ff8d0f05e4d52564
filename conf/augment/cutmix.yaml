defaults:
  - crop_flip
  - _self_

cutmix: 1.0
