console:
  _target_: ddp_suite.callbacks.Console
