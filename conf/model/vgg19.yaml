_target_: ddp_suite.models.vgg
depth: 19
norm: true
head: imagenet
pretrained: false
freeze: false
