defaults:
  - override /augment: crop_flip

_target_: ddp_suite.data.folder
root: ???
labels: labels.csv
