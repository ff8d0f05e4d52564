_target_: ddp_suite.models.resnet9
width: 32
