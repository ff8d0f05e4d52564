_target_: ddp_suite.models.transformers
name: ???
pretrained: true
freeze: false
