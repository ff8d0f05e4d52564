_target_: ddp_suite.training.Lora
rank: 8
alpha: 16
targets: null
