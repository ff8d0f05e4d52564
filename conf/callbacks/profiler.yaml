profiler:
  _target_: ddp_suite.callbacks.Profiler
  skip_steps: 3
  steps: 5
