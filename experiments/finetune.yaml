# A pretrained ResNet-18 on your own images, at the weights' own size, from a probe's head on. Set dataset.root.
# Needs the extra `timm`; model=resnet18 takes torchvision's weights and needs none.
defaults:
  - override /model: pretrained
  - override /dataset: folder
  - override /augment: resized_crop
  - override /optimizer: adamw

usual_smoothing: 0.1  # Not under `loss`, since only cross_entropy has label_smoothing.
model:
  name: resnet18.a1_in1k
  pretrained: true
adapt:
  probe_first: true
  keep_statistics: true
augment:
  scale: [0.35, 1.0]
optimizer:
  lr: auto
  decay_norms_and_biases: false
trainer:
  epochs: 10
  batch_size: 32
