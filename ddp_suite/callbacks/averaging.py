"""An exponential moving average of the weights."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field

from ddp_suite.runs.records import Result
from ddp_suite.training import Callback, Trainer
from ddp_suite.training.callback import passive
from ddp_suite.training.checkpoint import Weights


@dataclass
class WeightAveraging(Callback):
    """The average, running statistics included, is what gets validated, saved and tested."""

    decay: Annotated[float, Field(gt=0, lt=1)] = 0.999

    def __post_init__(self) -> None:
        self._average: Weights = {}

    def on_start(self, trainer: Trainer) -> None:
        weights = trainer.model.state_dict()
        floats = {key: value for key, value in weights.items() if value.is_floating_point()}
        self._average = {
            key: value.clone().copy_(self._average.get(key, value)) for key, value in floats.items()
        }

    @passive
    def on_step(self, trainer: Trainer) -> None:
        # A lower decay at first, or a short run would be scored mostly on its random start.
        decay = min(self.decay, trainer.step / (trainer.step + 9))
        weights = trainer.model.state_dict()
        torch._foreach_lerp_(list(self._average.values()), [weights[key] for key in self._average], 1 - decay)

    def on_end(self, trainer: Trainer, result: Result) -> None:
        self._average = {}  # A script may hand this object to another run.

    def scored_weights(self, weights: Weights) -> Weights:
        return weights | self._average

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average = state["average"]
