"""The loop, gradient sync, schedules, metrics and checkpoints."""

from ddp_suite.tasks.loss import BinaryCrossEntropy, CrossEntropy
from ddp_suite.training.adapt import Full, Lora, Probe
from ddp_suite.training.callback import Callback
from ddp_suite.training.exact import ExactSync
from ddp_suite.training.muon import Muon
from ddp_suite.training.schedules import constant, cosine, exponential, linear, one_cycle, step
from ddp_suite.training.sync import AllReduceSync, DdpSync
from ddp_suite.training.trainer import Trainer

__all__ = [
    "AllReduceSync",
    "BinaryCrossEntropy",
    "Callback",
    "CrossEntropy",
    "DdpSync",
    "ExactSync",
    "Full",
    "Lora",
    "Muon",
    "Probe",
    "Trainer",
    "constant",
    "cosine",
    "exponential",
    "linear",
    "one_cycle",
    "step",
]
