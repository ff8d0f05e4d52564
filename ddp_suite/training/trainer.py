"""The training loop."""

import numbers
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.loader import Batch
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Indices
from ddp_suite.errors import JobError, UserError
from ddp_suite.launch.signals import Interrupted
from ddp_suite.launch.watchdog import Sign
from ddp_suite.models.weights import weights_hash
from ddp_suite.runs.config import Config
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.records import Kind, Metrics, PauseScores, Record, Result, blank_result, pause_key
from ddp_suite.tasks import Task
from ddp_suite.training.added_groups import refuse_groups_on_one_rank
from ddp_suite.training.callback import Callback, is_passive
from ddp_suite.training.checkpoint import Checkpoint, TrainingState, Weights, loadable
from ddp_suite.training.checkpointer import Checkpointer
from ddp_suite.training.components import Components
from ddp_suite.training.evaluation import Diverged, Evaluator, Score, as_metrics
from ddp_suite.training.heartbeat import Heartbeat, Status, Throughput
from ddp_suite.training.learner import Learner
from ddp_suite.training.optimizers import learning_rates
from ddp_suite.training.pausing import Pause, Paused
from ddp_suite.training.predictions import write_predictions
from ddp_suite.training.probe import FittedProbe
from ddp_suite.training.progress import Meter, Progress, Timetable
from ddp_suite.training.recorder import Recorder

_Batches = Iterator[tuple[MicroBatch, Batch]]


@dataclass(frozen=True)
class Run:
    """Where a run is recorded, and what it continues from."""

    folder: RunFolder
    config: Config
    result: Result = field(default_factory=blank_result)
    resumed_state: TrainingState | None = None
    stop_signal: Callable[[], int] = lambda: 0
    """The signal that asks this rank to stop, which is SIGALRM after `trainer.time_limit`."""
    probe: FittedProbe | None = None
    """If it has just given the model its head."""
    pause_at: float | None = None


class Trainer:
    """All that is public here is for callbacks, ours and the user's alike, but for `fit` and `end`."""

    def __init__(self, components: Components, runtime: Runtime, run: Run) -> None:
        self._components = components
        self._settings = components.settings
        self._runtime = runtime
        self._world = runtime.world
        self._run = run
        state = run.resumed_state
        steps_per_epoch = components.order(self._world.size).steps_per_epoch
        self._timetable = Timetable(self._settings, steps_per_epoch, components.adapt.takes_steps)
        self._progress = Progress.from_state(state["progress"]) if state else Progress()
        self._progress.elapsed += run.probe.seconds if run.probe else 0
        self._evaluator = Evaluator(components, runtime)
        self._learner = Learner(components, runtime, state)
        # A graph's replay allocates nothing, so there only the first passes show the activations.
        autotunes = runtime.hardware.autotunes and not runtime.replays_graphs
        self._heartbeat = Heartbeat(self._world, self.step, autotunes)
        self._recorder = Recorder(run.folder, run.result, self._progress, self._world)
        self._checkpointer = Checkpointer(run.folder, self._settings, runtime, self.step if state else None)
        self._callbacks = self._own_callbacks(state["callbacks"] if state else {})
        self._pause = None
        if run.pause_at:
            warmup_steps = self._learner.schedule.warmup_steps
            self._pause = Pause(run.pause_at, self.total_steps, warmup_steps, (state or {}).get("pause", {}))
        self._first_step = self.step + 1
        self._wants_stop = False
        self._has_ended = False
        # Agreeing on a stop costs a message, so it is done at every step only if a callback may ask.
        may_ask = not all(is_passive(callback.on_step) for callback in self._callbacks.values())
        self._may_stop_at_any_step = self._world.any(may_ask)
        self.best_step: int | None = None
        """When this process last saved best.pt."""
        self.final_scores: dict[str, Score] = {}
        """Of the best weights, by split, from the `final` record on."""

    @property
    def model(self) -> nn.Module:
        """The one that trains, without any wrapper."""
        return self._learner.model

    @property
    def task(self) -> Task:
        return self._learner.task

    @property
    def optimizer(self) -> Optimizer:
        return self._learner.optimizer

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def world_size(self) -> int:
        return self._world.size

    @property
    def classes(self) -> list[str]:
        return self._components.data.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self._components.data.preprocessing

    @property
    def folder(self) -> Path:
        return self._run.folder.path

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self._progress.step

    @property
    def total_steps(self) -> int:
        return self._timetable.total_steps

    @property
    def epoch(self) -> int:
        """The one that the latest step belongs to, from 1."""
        return self._timetable.epoch_of(self.step)

    @property
    def total_epochs(self) -> int:
        return self._timetable.epochs

    @property
    def result(self) -> Result:
        """result.json as it stands."""
        return self._recorder.result

    @property
    def running(self) -> Metrics:
        """This epoch's means so far, the speed and the memory. They are renewed about once a second."""
        return self._progress.epoch_meter.means() | {
            "images_per_second": self._heartbeat.images_per_second,
            "peak_memory_mib": self._heartbeat.peak_memory_mib,
        }

    def higher_is_better(self, monitor: str) -> bool:
        return self._components.monitors[monitor]

    def images(self, split: str, samples: Sequence[int] | Indices) -> Tensor:
        """On the CPU, as the model gets them, with no augmentation."""
        return self._components.data.images(split, np.asarray(samples))

    def scored_model(self) -> nn.Module:
        """A plain copy on the CPU, with the weights that were scored last. At the end those are the best."""
        return self._evaluator.standard_model()

    def request_stop(self) -> None:
        """Finish early, as if this were the last step. Any rank may ask."""
        self._wants_stop = True

    def log(self, name: str, value: float | Tensor) -> None:
        """Record a number at this step, in metrics.jsonl, MLflow and TensorBoard. Rank 0's counts."""
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)):
            raise UserError(f"trainer.log({name!r}, ...) takes one number, not {str(value)[:80]}.")
        if not (isinstance(name, str) and name.strip()):
            raise UserError(f"trainer.log needs a name for the number, not {name!r}.")
        if name in self._components.metric_names:
            raise UserError(f"ddp-suite logs {name} itself. Give trainer.log another name.")
        if self._has_ended:
            raise UserError(
                f"trainer.log({name!r}, ...) comes too late in on_end. Log with the final record."
            )
        self._recorder.log(name, value, self.epoch)

    def save_weights(self, name: str, record: Record | None = None, wait: bool = True) -> None:
        """Write the weights that would be scored now to `checkpoints/<name>.pt`. Only rank 0 writes."""
        name = name.removesuffix(".pt")
        if name in ("last", "previous"):
            raise UserError(
                f"save_weights({name!r}) would replace what the run resumes from. Use another name."
            )
        if name == "best":
            self.best_step = self.step
        if self._world.is_leader:
            self._checkpointer.save(name, self._checkpoint() | (Checkpoint(record=record) if record else {}))
        if wait:
            self._checkpointer.wait()

    def fit(self) -> Outcome:
        """Train to the end, or until stopped. Every rank calls this, and gets the same outcome."""
        self._start()
        try:
            with self._evaluator.keeping_workers():
                self._train()
                self._test()
            outcome = Outcome()
        except Paused:
            outcome = Outcome("paused")
        except Interrupted as stop:
            outcome = Outcome("interrupted", f"Stopped by {stop.cause} at step {self.step}.", stop.signal)
        except Diverged as error:
            outcome = Outcome("diverged", f"{error}. Try a lower optimizer.lr, or trainer.clip_grad_norm.")
        except BaseException:
            with suppress(JobError):  # The first error is the one to show.
                self._checkpointer.wait()
                self._recorder.flush()
            raise
        self._checkpointer.wait()
        self._recorder.flush()
        return outcome

    def end(self, outcome: Outcome) -> None:
        """After `fit`, or on rank 0 after any rank's failure."""
        self._has_ended = True
        self._recorder.close(outcome, self._latest_figures())
        for name, callback in self._callbacks.items():
            try:
                with self._runtime.watchdog.during(f"in callbacks.{name}, at the end"):
                    callback.on_end(self, self.result)
            except Exception:  # The run is over, and this cannot change how.
                log.warning("callbacks.%s failed at the end:\n%s", name, traceback.format_exc().rstrip())

    def _start(self) -> None:
        self._recorder.update({})
        self._call("on_start")
        self._callback_states()  # One that cannot be saved is refused now, and not after an epoch.
        if self._run.resumed_state:
            self._learner.restore_added_groups(self._run.resumed_state)

    def _train(self) -> None:
        if self._run.probe:
            details = Record(whole=True, provisional=False, probed=True)
            self._record("epoch", 0, as_metrics(self._validate()), details)
        elif self.step == 0 and self._settings.eval_at_start:
            self._record("epoch", 0, as_metrics(self._validate()))
        micro_batches = self._components.scaled_micro_batches(self._world, self.step, self.total_steps)
        with closing(self._components.training_loader(self._runtime).batches(micro_batches)) as batches:
            while self._progress.epoch_meter.count or not self._is_over():
                self._train_epoch(batches)
        self._checkpointer.wait()
        self._recorder.update(self._latest_figures())
        self._adopt_latest()
        self._call("on_training_end")

    def _is_over(self) -> bool:
        return self.step >= self.total_steps or self._progress.stopped_early

    def _train_epoch(self, batches: _Batches) -> None:
        epoch = self._progress.epochs + 1
        last_step = epoch * self._timetable.steps_per_epoch
        self._learner.stopwatch.restart()
        while self.step < last_step and not self._is_over():
            self._pause_if_due()
            rates = self._optimize(batches)
            self._call("on_step")
            if self._may_stop_at_any_step or self.step == self._first_step:
                self._agree_on_stopping()
            self._learner.stopwatch.lap("other")
            if self._status_is_due(self.step) or self._progress.stopped_early:
                status = self._exchange_status()
                self._log_if_due(rates)
                self._save_if_due(status)
                self._stop_if_signalled(status)
        self._close_epoch(epoch, is_whole=self.step == last_step)

    def _optimize(self, batches: _Batches) -> Metrics:
        """One optimizer step. Returns its learning rates, if they will be recorded."""
        step = self.step + 1
        self._learner.step(self.step, batches, measure_norm=self._timetable.logs(step))
        self._progress.step = step
        if self._pause and self._world.is_leader:
            self._pause.observe(step, self.model)
        if self._timetable.opens_epoch(step):
            self._progress.learning_rates = learning_rates(self.optimizer)
        return learning_rates(self.optimizer) if self._timetable.logs(step) else {}

    def _agree_on_stopping(self) -> None:
        self._progress.stopped_early |= self._world.any(self._wants_stop)

    def _status_is_due(self, step: int) -> bool:
        if self._pause and step == self._pause.step:
            return True
        return self._timetable.logs(step) or self._checkpointer.is_due(step) or self._heartbeat.is_due(step)

    def _exchange_status(self) -> Status:
        self._checkpointer.check()
        seconds = self._learner.stopwatch.read()
        is_warming_up = self._learner.is_warming_up
        own = Status(
            *self._learner.read_meter(),
            seconds=seconds,
            longest_seconds=sum(seconds.values()),
            peak_memory_mib=self._runtime.peak_memory_mib(),
            is_warming_up=is_warming_up,
            signal=self._run.stop_signal(),
            wants_checkpoint=self._checkpointer.is_overdue(),
        )
        status = self._heartbeat.beat(self.step, own)
        self._recorder.flush()
        if status.diverged_at:
            raise Diverged(f"The loss was not finite at step {status.diverged_at}")
        self._progress.add(status.meter, status.seconds, self.world_size)
        return status

    def _log_if_due(self, rates: Metrics) -> None:
        if self._timetable.logs_only_as_the_last(self.step):
            self._save_last_if_behind()
        if self._timetable.logs(self.step):
            metrics = self._progress.log_meter.means() | rates
            metrics["grad_norm"] = self._learner.gradient_norm.item()
            metrics["images_per_second"] = self._heartbeat.recent.images_per_second
            self._progress.log_meter = Meter()
            self._heartbeat.recent = Throughput()
            self._record("step", self.epoch, metrics)
            self._agree_on_stopping()
        self._learner.stopwatch.lap("other")

    def _save_if_due(self, status: Status) -> None:
        """An epoch's end has a save of its own."""
        is_due = self._checkpointer.is_due(self.step) or status.wants_checkpoint
        if is_due and not self._timetable.closes_epoch(self.step):
            self._save_last_if_behind()
            self._learner.stopwatch.restart()

    def _stop_if_signalled(self, status: Status) -> None:
        """After the very last step there is nothing left to interrupt."""
        if status.signal and self.step < self.total_steps:
            self._save_last_if_behind()
            raise Interrupted(status.signal)

    def _pause_if_due(self) -> None:
        """Its scores go into no record, so that no callback or schedule acts on them."""
        if not self._pause or self.step < self._pause.step:
            return
        self._save_last_if_behind()
        latest = self._validate(is_brief=False)["val"].metrics
        self._evaluator.adopt(self._as_scored(self.model.state_dict() | self._pause.mean), self.step)
        scores = PauseScores(latest=latest, averaged=self._score("val")["val"].metrics)
        self.result["pauses"] = self.result.get("pauses", {}) | {pause_key(self._pause.share): scores}
        raise Paused

    def _close_epoch(self, epoch: int, is_whole: bool) -> None:
        """A score that only a stop has called for is provisional.

        The epoch is then saved as still open, so that a resumed run closes it as an unbroken one would.
        """
        is_due = self._timetable.validates(epoch)
        is_provisional = not is_whole or (self._timetable.is_cut_short and self._is_over() and not is_due)
        if is_provisional:
            self._save_last_if_behind()
            self._checkpointer.wait()
        meter = self._progress.epoch_meter
        self._progress.epoch_meter = Meter()
        metrics = meter.means("train_") | self._progress.learning_rates
        if is_due or self._is_over():
            metrics |= as_metrics(self._validate())
        else:
            self._adopt_latest()
        self._learner.schedule.observe(self.step, metrics)
        metrics["peak_memory_mib"] = self._heartbeat.share_peak_memory(self._runtime.peak_memory_mib())
        ranks = self._heartbeat.take_rank_figures(meter.sums)
        details = Record(images=meter.count, whole=is_whole, provisional=is_provisional, ranks=ranks)
        self._record("epoch", epoch, metrics, details)
        self._agree_on_stopping()
        if not is_provisional:
            self._save_last()

    def _adopt_latest(self) -> None:
        self._evaluator.adopt(self._scored_weights(), self.step)

    def _validate(self, is_brief: bool = True) -> dict[str, Score]:
        self._adopt_latest()
        splits = ("val", "test") if self._settings.eval_split == "test" else ("val",)
        return self._score(*splits, is_brief=is_brief and not self._components.monitors_auc)

    def _score(self, *splits: str, is_brief: bool = False) -> dict[str, Score]:
        """Until the first step, a probe's scores hold."""
        if self._run.probe and not self.step:
            return {split: found for split, found in self._run.probe.scores.items() if split in splits}
        return self._evaluator.score(*splits, is_brief=is_brief)

    def _test(self) -> None:
        self._checkpointer.wait()
        best = self._checkpointer.load_best()
        if "task" in best:
            self.task.load_state_dict(best["task"])
        self._runtime.broadcast(self.task.state_dict().values())
        self._evaluator.adopt(best.get("model"), self.step)
        splits = ("val",) if self.result.get("test_withheld") else ("val", "test")
        scores = self.final_scores = self._score(*splits)
        self._heartbeat.share_peak_memory(self._runtime.peak_memory_mib())
        write_predictions(self.folder, scores, self._components.data, self.task)
        self._record("final", self._progress.epochs, as_metrics(scores))
        self.result["val"] = scores["val"].metrics if "val" in scores else None
        self.result["test"] = scores["test"].metrics if "test" in scores else None
        self.result["temperature"] = self.task.confidence_temperature
        self.result["best_epoch"] = best.get("epoch", self._progress.epochs)
        if self._world.is_leader:
            scored = best.get("model") or self._evaluator.weights
            self.result["weights_hash"] = weights_hash(scored, self.task.state_dict())

    def _record(self, kind: Kind, epoch: int, metrics: Metrics, details: Record | None = None) -> None:
        self._call("on_record", self._recorder.add(kind, epoch, metrics, details))
        self._recorder.flush()

    def _latest_figures(self) -> Result:
        figures = Result(checkpoint_step=self._checkpointer.written_step)
        if speed := self._heartbeat.images_per_second:
            figures |= {"images_per_second": speed, "peak_memory_mib": self._heartbeat.peak_memory_mib}
        elif self._run.probe and not self.total_steps:
            speed_of_features = self._run.probe.images_per_second
            figures |= {
                "images_per_second": speed_of_features,
                "peak_memory_mib": self._heartbeat.peak_memory_mib,
            }
        return figures

    def _save_last_if_behind(self) -> None:
        if self._checkpointer.saved_step != self.step:
            self._adopt_latest()
            self._save_last()

    def _save_last(self) -> None:
        if self._world.is_leader:
            self._recorder.flush()
            state = self._training_state()
            self._checkpointer.save("last", self._checkpoint() | {"training": state})
        self._checkpointer.note_saved(self.step)
        if self._recorder.is_due():
            self._recorder.update(self._latest_figures())

    def _checkpoint(self) -> Checkpoint:
        data = self._components.data
        architecture = self._components.architecture
        checkpoint: Checkpoint = {
            "model": self._evaluator.weights if self._evaluator.step == self.step else self._scored_weights(),
            "task": self.task.state_dict(),
            "classes": data.classes,
            "config": self._run.config,
            "preprocessing": data.preprocessing.as_dict(),
            "data_fingerprint": data.fingerprint,
            "content_fingerprint": data.content_fingerprint,
            "seen": self._components.seen,
            "seen_at_start": data.source.account.seen_at_start,
            "precision": self._runtime.precision,
            "step": self.step,
            "epoch": self._progress.epochs,
            "temperature": self.task.confidence_temperature,
        }
        return checkpoint | {"architecture": architecture} if architecture else checkpoint

    def _training_state(self) -> TrainingState:
        state = self._learner.state_dict()
        state["progress"] = self._progress.state_dict()
        state["callbacks"] = self._callback_states()
        if self._pause:
            state["pause"] = self._pause.state_dict()
        trained = self.model.state_dict()
        if self._as_scored(trained) is not trained:
            state["model"] = trained
        return state

    def _own_callbacks(self, states: dict[str, dict[str, Any]]) -> dict[str, Callback]:
        """This rank's, with their saved state. The others may then count on best.pt's being chosen."""
        picker = self._components.best_picker
        in_order = sorted(self._components.callbacks.items(), key=lambda entry: entry[1] is not picker)
        own = {name: callback for name, callback in in_order if self._world.is_leader or callback.every_rank}
        for name, callback in own.items():
            if name in states:
                callback.load_state_dict(states[name])
        return own

    def _callback_states(self) -> dict[str, dict[str, Any]]:
        return {
            name: loadable(callback.state_dict(), f"callbacks.{name}.state_dict()")
            for name, callback in self._callbacks.items()
        }

    def _scored_weights(self) -> Weights:
        weights = self._as_scored(self.model.state_dict())
        return weights | self._run.probe.head if self._run.probe and not self.step else weights

    def _as_scored(self, weights: Weights) -> Weights:
        for callback in self._callbacks.values():
            weights = callback.scored_weights(weights)
        return self._components.adapt.merged(weights)

    def _call(self, hook: str, *records: Record) -> None:
        # Where no other rank waits for it, a callback may compute for as long as it likes.
        sign = Sign.EFFORT if self.world_size == 1 else Sign.NOTES
        for name, callback in self._callbacks.items():
            method = getattr(callback, hook)
            if records and records[0]["kind"] == "epoch" and not is_passive(method):
                self._checkpointer.wait()  # It may be about to copy best.pt.
            known = len(self.optimizer.param_groups)
            with self._runtime.watchdog.during(f"in callbacks.{name}.{hook}, after step {self.step}", sign):
                method(self, *records)
            if self.world_size > 1 and not callback.every_rank:
                refuse_groups_on_one_rank(name, self.optimizer.param_groups[known:], self.model, self.task)
