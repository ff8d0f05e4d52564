early_stopping:
  _target_: ddp_suite.callbacks.EarlyStopping
  monitor: val_loss
  patience: 5
  min_delta: 0.0
