_target_: ddp_suite.training.AllReduceSync
flatten: true
