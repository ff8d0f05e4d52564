_target_: ddp_suite.training.one_cycle
pct_start: 0.3
div_factor: 25
final_div_factor: 1.0e+4
