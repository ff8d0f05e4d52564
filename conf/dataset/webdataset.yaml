defaults:
  - override /augment@_global_.augment: crop_flip

_target_: ddp_suite.data.webdataset
root: null
columns:
  file: null
  label: null
  split: null
  split_order: null
  group: null
classes: null
first_label: null
label_separator: null
eval_as: null
