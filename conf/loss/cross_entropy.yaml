_target_: ddp_suite.training.CrossEntropy
label_smoothing: ${oc.select:usual_smoothing,0.0}
class_weights: null
