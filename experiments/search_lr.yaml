# Searches the learning rate for the best validation accuracy. Needs the extra `optuna`.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0  # So that a repeated command replays the trials that have finished.
    params:
      optimizer.lr: tag(log, interval(0.001, 1))
