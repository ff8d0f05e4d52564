_target_: ddp_suite.training.Full
