ema:
  _target_: ddp_suite.callbacks.WeightAveraging
  decay: 0.999
