_target_: ddp_suite.models.t2t_vit
depth: 12
width: 256
heads: 4
mlp_ratio: 2
tokens: transformer
dropout: 0.0
