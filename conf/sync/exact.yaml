_target_: ddp_suite.training.ExactSync
shards: 4
