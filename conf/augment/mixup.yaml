defaults:
  - crop_flip
  - _self_

mixup: 0.2
