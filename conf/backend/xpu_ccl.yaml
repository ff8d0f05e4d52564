_target_: ddp_suite.backends.XpuCcl
collectives: auto
