# A pretrained ResNet-18 on your own images, at the weights' own size. Set dataset.root.
# Needs the extra `timm`; model=resnet18 takes torchvision's weights and needs none.
defaults:
  - override /model: timm
  - override /dataset: folder
  - override /augment: resized_crop
  - override /optimizer: adamw

model:
  name: resnet18.a1_in1k
  pretrained: true
augment:
  scale: [0.5, 1.0]
optimizer:
  lr: 1.0e-3
  decay_norms_and_biases: false
trainer:
  epochs: 10
  batch_size: 32
