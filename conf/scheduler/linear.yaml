_target_: ddp_suite.training.linear
min_lr: 0.0
