_target_: ddp_suite.training.exponential
gamma: 0.9
