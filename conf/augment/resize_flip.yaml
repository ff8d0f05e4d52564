_target_: ddp_suite.data.ResizeFlip
