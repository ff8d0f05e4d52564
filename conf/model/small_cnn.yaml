_target_: ddp_suite.models.small_cnn
width: 16
dropout: 0.1
