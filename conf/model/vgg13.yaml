_target_: ddp_suite.models.vgg
depth: 13
norm: true
head: imagenet
pretrained: false
freeze: false
