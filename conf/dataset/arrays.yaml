defaults:
  - override /augment@_global_.augment: crop_flip

_target_: ddp_suite.data.arrays
root: null
names:
  images: null
  labels: null
  classes: null
columns:
  split: null
  split_order: null
  group: null
channel_axis: null
classes: null
first_label: null
label_separator: null
eval_as: null
