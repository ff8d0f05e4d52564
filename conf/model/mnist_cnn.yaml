_target_: ddp_suite.models.mnist_cnn
