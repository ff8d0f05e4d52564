_target_: ddp_suite.backends.auto
