_target_: ddp_suite.training.DdpSync
bucket_mb: 25
find_unused_parameters: false
compress_bf16: false
