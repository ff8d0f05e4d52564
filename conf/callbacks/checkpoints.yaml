checkpoints:
  _target_: ddp_suite.callbacks.Checkpoints
  monitor: val_accuracy
  not_before_epoch: 0
  keep_every_epochs: null
