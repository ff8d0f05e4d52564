_target_: ddp_suite.training.step
step_epochs: 30
gamma: 0.1
