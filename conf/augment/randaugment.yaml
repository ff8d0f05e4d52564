defaults:
  - crop_flip
  - _self_

transforms:
  - _target_: torchvision.transforms.v2.RandAugment
    num_ops: 2
    magnitude: 9
