_target_: ddp_suite.models.vgg
depth: 16
norm: true
head: imagenet
pretrained: false
freeze: false
