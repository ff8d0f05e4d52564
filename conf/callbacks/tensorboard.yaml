tensorboard:
  _target_: ddp_suite.callbacks.TensorBoard
