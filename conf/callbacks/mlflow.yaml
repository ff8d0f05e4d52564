mlflow:
  _target_: ddp_suite.callbacks.MLflow
