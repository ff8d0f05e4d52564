# A linear probe of a pretrained backbone on your own images. Set dataset.root, and sweep model.name.
defaults:
  - finetune
  - override /adapt: probe
