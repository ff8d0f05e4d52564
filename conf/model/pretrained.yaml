_target_: ddp_suite.models.pretrained
name: ???
pretrained: true
freeze: false
