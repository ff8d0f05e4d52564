_target_: ddp_suite.models.resnet
depth: 101
resnext: true
stem: imagenet
skip: true
zero_init_residual: true
pretrained: false
freeze: false
