"""What a run's checkpoints hold, and which weights are the ones to score."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ddp_suite.launch.world import World
from ddp_suite.runs.config import Config
from ddp_suite.training.callback import Callback
from ddp_suite.training.checkpoint import Checkpoint, Weights, loadable
from ddp_suite.training.components import Components
from ddp_suite.training.evaluator import Evaluator
from ddp_suite.training.learner import Learner
from ddp_suite.training.progress import Progress
from ddp_suite.training.writer import CheckpointWriter


@dataclass
class Saver:
    """Every rank calls its methods, but for `save_weights`. Only rank 0 writes."""

    components: Components
    config: Config
    precision: str
    world: World
    progress: Progress
    learner: Learner
    evaluator: Evaluator
    callbacks: Mapping[str, Callback]
    writer: CheckpointWriter

    def __post_init__(self) -> None:
        self._saved_at, self._saved_step = time.monotonic(), self.writer.last_step
        self._scored_step: int | None = None

    @property
    def is_up_to_date(self) -> bool:
        return self._saved_step == self.progress.step

    @property
    def is_overdue(self) -> bool:
        minutes = self.components.settings.checkpoint_every_minutes or math.inf
        return time.monotonic() - self._saved_at > 60 * minutes

    def adopt(self, weights: Weights | None) -> None:
        self.evaluator.adopt(weights)
        self._scored_step = self.progress.step

    def adopt_latest(self) -> None:
        self.adopt(self._scored_weights())

    def save_weights(self, name: str, details: Checkpoint) -> None:
        if self.world.is_leader:
            self.writer.save(name, self._checkpoint() | details)

    def save_last(self) -> None:
        if self.world.is_leader:
            state = self.learner.state_dict() | {
                "progress": self.progress.state_dict(),
                "callbacks": self.callback_states(),
            }
            trained = self.learner.model.state_dict()
            if any(callback.scored_weights(trained) is not trained for callback in self.callbacks.values()):
                state["model"] = trained
            self.save_weights("last", {"training": state})
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step

    def callback_states(self) -> dict[str, dict[str, Any]]:
        return {
            name: loadable(callback.state_dict(), f"callbacks.{name}.state_dict()")
            for name, callback in self.callbacks.items()
        }

    def _scored_weights(self) -> Weights:
        weights = self.learner.model.state_dict()
        for callback in self.callbacks.values():
            weights = callback.scored_weights(weights)
        return weights

    def _checkpoint(self) -> Checkpoint:
        data, is_scored = self.components.data, self._scored_step == self.progress.step
        return {
            "model": self.evaluator.weights if is_scored else self._scored_weights(),
            "task": self.learner.task.state_dict(),
            "classes": data.classes,
            "config": self.config,
            "preprocessing": data.preprocessing.as_dict(),
            "data_fingerprint": data.fingerprint,
            "precision": self.precision,
            "step": self.progress.step,
            "epoch": self.progress.epochs,
        }
