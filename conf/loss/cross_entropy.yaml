_target_: ddp_suite.training.CrossEntropy
label_smoothing: 0.0
class_weights: null
