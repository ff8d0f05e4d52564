# Drops the worse settings early, gives the rest new seeds, and scores only the winner on test.
_target_: hydra_plugins.ddp_suite_halving.HalvingSweeper
_convert_: all
factor: 3
finalists: 3
max_seeds: 6
n_trials: null
seed: 0
params: null
