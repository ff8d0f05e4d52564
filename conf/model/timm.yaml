_target_: ddp_suite.models.timm
name: ???
pretrained: false
freeze: false
