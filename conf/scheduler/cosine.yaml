_target_: ddp_suite.training.cosine
min_lr: 0.0
warmup_epochs: auto
