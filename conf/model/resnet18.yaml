_target_: ddp_suite.models.resnet
depth: 18
stem: imagenet
skip: true
zero_init_residual: true
pretrained: false
freeze: false
