_target_: ddp_suite.backends.CpuGloo
