_target_: ddp_suite.training.Probe
