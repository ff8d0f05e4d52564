_target_: ddp_suite.models.t2t_vit
depth: 14
width: 384
heads: 6
mlp_ratio: 3
tokens: transformer
dropout: 0.0
