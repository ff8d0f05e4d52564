"""Callbacks that judge epochs by a metric. The test set is never among the choices."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from ddp_suite.errors import UserError
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Record, Result
from ddp_suite.training import Trainer
from ddp_suite.training.callback import Monitoring, passive
from ddp_suite.training.checkpoint import load_checkpoint

log = logging.getLogger(__name__)
_SETTLED = "best_before_stop"  # The best whole epoch, while a cut one is best.pt, in case the run goes on.


def _merit(trainer: Trainer, record: Record, monitor: str) -> float | None:
    """Higher is better. None unless this record is of a trained epoch or a probe, and has the metric."""
    is_trained = record["kind"] == "epoch" and (record["epoch"] or record.get("probed"))
    value = record["metrics"].get(monitor) if is_trained else None
    if value is None or math.isnan(value):
        return None
    return float(value if trainer.higher_is_better(monitor) else -value)


@dataclass
class Checkpoints(Monitoring):
    """Writes `best.pt`. A tie goes to the lower validation loss. With nothing to go by, best is last."""

    picks_best = True

    monitor: str = "val_accuracy"
    not_before_epoch: NonNegativeInt = 0
    keep_every_epochs: PositiveInt | None = None

    def on_start(self, trainer: Trainer) -> None:
        self._best: tuple[float, float] | None = None
        # The file, not the resumed state, says what is best: it may be newer than last.pt.
        path, settled = map(RunFolder(trainer.folder).checkpoint, ("best", _SETTLED))
        if trainer.step and settled.exists():
            settled.replace(path)
        if trainer.step and path.exists():
            try:
                record = load_checkpoint(path).get("record") or Record()
            except UserError as error:
                log.warning("%s The best is chosen anew from here on.", error)
                return
            self._best = None if record.get("provisional") else self._rank(trainer, record)
            if self._best and not record["whole"]:
                log.warning("best.pt is from an epoch that was cut short, which an unbroken run lacks.")

    def _rank(self, trainer: Trainer, record: Record) -> tuple[float, float] | None:
        if not record or record["epoch"] < self.not_before_epoch:
            return None
        merit = _merit(trainer, record, self.monitor)
        return None if merit is None else (merit, _merit(trainer, record, "val_loss") or 0)

    @passive
    def on_record(self, trainer: Trainer, record: Record) -> None:
        rank = self._rank(trainer, record)
        if rank and (self._best is None or rank > self._best):
            if self._best and record.get("provisional"):
                folder = RunFolder(trainer.folder)
                folder.checkpoint("best").replace(folder.checkpoint(_SETTLED))
            self._best = rank
            trainer.save_weights("best", record, wait=False)
        if self.keep_every_epochs and record.get("whole") and record["epoch"] % self.keep_every_epochs == 0:
            trainer.save_weights(f"epoch_{record['epoch']:04d}", record, wait=False)

    def on_training_end(self, trainer: Trainer) -> None:
        if self._best is None:
            trainer.save_weights("best")


@dataclass
class EarlyStopping(Monitoring):
    """Ends the run after `patience` evaluations in a row that gain no more than `min_delta`."""

    monitor: str = "val_loss"
    patience: PositiveInt = 5
    min_delta: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        self._best = -math.inf
        self._waited = 0

    def on_end(self, trainer: Trainer, result: Result) -> None:
        self.__post_init__()  # A script may hand this object to another run.

    @passive
    def on_record(self, trainer: Trainer, record: Record) -> None:
        merit = _merit(trainer, record, self.monitor)
        # A fine-tune may need longer than the patience to get back to its probe's loss.
        if merit is None or record["provisional"] or record.get("probed"):
            return
        if merit > self._best + self.min_delta:
            self._best = merit
            self._waited = 0
        else:
            self._waited += 1
        if self._waited >= self.patience:
            log.info("Stopping early: %s has not improved in %d evaluations.", self.monitor, self._waited)
            trainer.request_stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"]
        self._waited = state["waited"]
