plots:
  _target_: ddp_suite.callbacks.Plots
