defaults:
  - override /augment@_global_.augment: crop_flip

_target_: ddp_suite.data.folder
root: null
labels: labels.csv
columns:
  file: null
  label: null
  split: null
  split_order: null
  group: null
encoding: null
classes: null
first_label: null
label_separator: null
eval_as: null
class_depth: null
split_files: null
