_target_: ddp_suite.training.Muon
lr: 1.0e-2
momentum: 0.95
nesterov: true
weight_decay: 0.05
ns_steps: 5
kernel_rms: null
