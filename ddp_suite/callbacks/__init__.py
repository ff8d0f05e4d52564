"""What happens around the loop. To add one, subclass `Callback` and name it in `conf/callbacks/`."""

from ddp_suite.callbacks.averaging import WeightAveraging
from ddp_suite.callbacks.console import Console
from ddp_suite.callbacks.mlflow import MLflow
from ddp_suite.callbacks.plots import Plots
from ddp_suite.callbacks.profiler import Profiler
from ddp_suite.callbacks.selection import Checkpoints, EarlyStopping
from ddp_suite.callbacks.tensorboard import TensorBoard
from ddp_suite.training.callback import Callback, Monitoring, passive

__all__ = [
    "Callback",
    "Checkpoints",
    "Console",
    "EarlyStopping",
    "MLflow",
    "Monitoring",
    "Plots",
    "Profiler",
    "TensorBoard",
    "WeightAveraging",
    "passive",
]
