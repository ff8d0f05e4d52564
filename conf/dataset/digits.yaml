_target_: ddp_suite.data.digits
