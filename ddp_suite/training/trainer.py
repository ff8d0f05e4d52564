"""The training loop."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from torch import nn
from torch.optim import Optimizer

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.loader import Batch
from ddp_suite.data.order import MicroBatch
from ddp_suite.errors import JobError, UserError
from ddp_suite.launch.signals import StopRequest
from ddp_suite.runs.config import Config
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Metrics, Record, Result, Status, blank_result
from ddp_suite.tasks import Task
from ddp_suite.training.checkpoint import Checkpoint, TrainingState, load_checkpoint, weights_hash
from ddp_suite.training.components import Components
from ddp_suite.training.evaluation import Score
from ddp_suite.training.evaluator import Diverged, Evaluator, as_metrics
from ddp_suite.training.heartbeat import Heartbeat, RankStatus, Throughput
from ddp_suite.training.hooks import call, call_at_the_end, is_users
from ddp_suite.training.learner import Learner
from ddp_suite.training.meter import Meter
from ddp_suite.training.optimizers import learning_rates
from ddp_suite.training.predictions import write_predictions
from ddp_suite.training.progress import Progress
from ddp_suite.training.recorder import Recorder
from ddp_suite.training.saver import Saver
from ddp_suite.training.writer import CheckpointWriter


@dataclass(frozen=True)
class Run:
    """Where a run is recorded, and what it continues from."""

    folder: RunFolder
    config: Config
    result: Result = field(default_factory=blank_result)
    resumed_state: TrainingState | None = None
    stop: StopRequest = field(default_factory=StopRequest)
    started: float = field(default_factory=time.monotonic)
    """When the clock of `trainer.time_limit` began."""


class _Interrupted(Exception):
    pass


class Trainer:
    """Callbacks may rely on the properties, `request_stop` and `save_weights`."""

    def __init__(self, components: Components, runtime: Runtime, run: Run) -> None:
        self.components, self.runtime, self.run, self.settings = components, runtime, run, components.settings
        world, state = runtime.world, run.resumed_state
        self.order = components.order(world.size)
        planned_steps = self.settings.epochs * self.order.steps_per_epoch
        self.total_steps = min(planned_steps, self.settings.max_steps or planned_steps)
        self.progress = Progress.from_state(state["progress"]) if state else Progress()
        self.evaluator = Evaluator(components, runtime)
        self.learner = Learner(components, runtime, state)
        self.heartbeat = Heartbeat(world, self.progress.step)
        self.recorder = Recorder(run.folder, run.result, self.progress, world)
        self.callbacks = {
            name: c for name, c in components.callbacks.items() if world.is_leader or c.every_rank
        }
        for name, callback in self.callbacks.items():
            if state and name in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][name])
        self.final_scores: dict[str, Score] = {}
        self._wants_stop = False
        self.writer = CheckpointWriter(run.folder, runtime, self.progress.step if state else None)
        self.saver = Saver(
            components,
            run.config,
            runtime.precision,
            world,
            self.progress,
            self.learner,
            self.evaluator,
            self.callbacks,
            self.writer,
        )
        self._is_cut_short = self.total_steps < planned_steps
        self._first_step = self.progress.step + 1
        # Agreeing on a stop costs a message, so it is done at every step only if a user's code may ask.
        self._may_stop_at_any_step = world.any(any(is_users(c, "on_step") for c in self.callbacks.values()))

    @property
    def model(self) -> nn.Module:
        """The one that trains, without any wrapper."""
        return self.learner.model

    @property
    def task(self) -> Task:
        return self.learner.task

    @property
    def optimizer(self) -> Optimizer:
        return self.learner.optimizer

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self.progress.step

    @property
    def rank(self) -> int:
        return self.runtime.world.rank

    @property
    def world_size(self) -> int:
        return self.runtime.world.size

    @property
    def classes(self) -> list[str]:
        return self.components.data.classes

    @property
    def folder(self) -> Path:
        return self.run.folder.path

    def fit(self) -> Result:
        """Train to the end, or until stopped. Every rank calls this and gets the same status."""
        self.recorder.update({"status": "running"})
        call(self, "on_start")
        self.saver.callback_states()  # One that cannot be saved is refused now, and not after an epoch.
        if self.run.resumed_state:
            self.learner.restore_added_groups(self.run.resumed_state)
        try:
            with self.evaluator.keeping_workers():
                self._train()
                self.writer.wait()
                self._update_result({})
                self.saver.adopt_latest()
                call(self, "on_training_end")
                self._test()
        except _Interrupted as stop:
            self.writer.wait()
            cause = (
                "trainer.time_limit" if stop.args[0] == signal.SIGALRM else signal.Signals(stop.args[0]).name
            )
            return self.end("interrupted", f"Stopped by {cause} at step {self.progress.step}.", stop.args[0])
        except Diverged as error:
            self.writer.wait()
            return self.end("diverged", f"{error}. Try a lower optimizer.lr, or trainer.clip_grad_norm.")
        finally:
            with suppress(JobError):  # After an error, that is the one to show.
                self.writer.wait()
        # A signal that came too late to interrupt this run must still stop its sweep.
        return self.end(
            "finished", stop_signal=max(self.runtime.world.all_gather(self.run.stop.signal)) or None
        )

    def end(self, status: Status, error: str | None = None, stop_signal: int | None = None) -> Result:
        result = self._update_result({"status": status, "error": error, "signal": stop_signal})
        call_at_the_end(self, result)
        return result

    def request_stop(self) -> None:
        """Finish early, as if this were the last step. Any rank may ask."""
        self._wants_stop = True

    def save_weights(self, name: str, **details: Any) -> None:
        """Write the weights that would be scored now to `checkpoints/<name>.pt`. Only rank 0 writes."""
        name = name.removesuffix(".pt")
        if name in ("last", "previous"):
            raise UserError(
                f"save_weights({name!r}) would replace what the run resumes from. Use another name."
            )
        self.saver.save_weights(name, cast(Checkpoint, details))
        self.writer.wait()

    def _train(self) -> None:
        progress, world, steps_per_epoch = self.progress, self.runtime.world, self.order.steps_per_epoch
        if progress.step == 0 and self.settings.eval_at_start:
            self._record("epoch", 0, as_metrics(self._validate()))
        micro_batches = self.components.micro_batches(world, progress.step, self.total_steps)
        with closing(self.components.training_loader(self.runtime).batches(micro_batches)) as batches:
            while progress.epoch_meter.count or not self._is_over():
                epoch_end = (progress.epochs + 1) * steps_per_epoch
                self.learner.stopwatch.restart()
                while progress.step < epoch_end and not self._is_over():
                    self._step(batches)
                self._close_epoch(is_whole=progress.step == epoch_end)

    def _is_over(self) -> bool:
        return self.progress.step >= self.total_steps or self.progress.stopped_early

    def _step(self, batches: Iterator[tuple[MicroBatch, Batch]]) -> None:
        progress, settings, steps_per_epoch = self.progress, self.settings, self.order.steps_per_epoch
        step = progress.step + 1
        opens_epoch, closes_epoch = progress.step % steps_per_epoch == 0, step % steps_per_epoch == 0
        always_logs = step % settings.log_every_steps == 0 or closes_epoch
        logs = always_logs or step == self.total_steps
        saves = step % (settings.checkpoint_every_steps or math.inf) == 0
        exchanges = logs or saves or self.heartbeat.is_due(step)
        self.learner.stopwatch.begin_step(step, will_be_read=exchanges)
        self.learner.step(progress.step, batches, measure_norm=logs)
        rates = learning_rates(self.optimizer) if logs or opens_epoch else {}
        if opens_epoch:
            progress.learning_rates = rates
        progress.step = step
        call(self, "on_step")
        if self._may_stop_at_any_step or step == self._first_step:
            self._agree_on_stopping()
        self.learner.stopwatch.lap("other")
        if not (exchanges or progress.stopped_early):
            return
        statuses = self._exchange_status()
        if logs and not always_logs:  # A run that goes on past trainer.max_steps has no such record.
            self._save_last()
        if logs:
            self._log_step(rates)
        self.learner.stopwatch.lap("other")
        # After the very last step there is nothing left to interrupt.
        stop_signal = max(status.signal for status in statuses) if step < self.total_steps else 0
        if stop_signal or (not closes_epoch and (saves or statuses[0].wants_checkpoint)):
            self._save_last()
            self.learner.stopwatch.restart()
        if stop_signal:
            raise _Interrupted(stop_signal)

    def _agree_on_stopping(self) -> None:
        self.progress.stopped_early |= self.runtime.world.any(self._wants_stop)

    def _exchange_status(self) -> list[RankStatus]:
        self.writer.check()
        progress = self.progress
        is_out_of_time = time.monotonic() - self.run.started > self.settings.time_limit_seconds()
        seconds = self.learner.stopwatch.read()
        own = RankStatus(
            *self.learner.read_meter(),
            seconds=seconds,
            peak_memory_mib=self.runtime.peak_memory_mib(),
            signal=self.run.stop.signal or (int(signal.SIGALRM) if is_out_of_time else 0),
            wants_checkpoint=self.saver.is_overdue,
        )
        statuses = self.heartbeat.beat(progress.step, own)
        if steps := [status.diverged_at for status in statuses if status.diverged_at]:
            raise Diverged(f"The loss was not finite at step {min(steps)}")
        for status in statuses:
            progress.epoch_meter += status.meter
            progress.log_meter += status.meter
            for phase, spent in status.seconds.items():
                progress.seconds[phase] = progress.seconds.get(phase, 0) + spent / len(statuses)
        return statuses

    def _log_step(self, rates: Metrics) -> None:
        metrics = {
            **self.progress.log_meter.means(),
            **rates,
            "grad_norm": self.learner.gradient_norm.item(),
            "images_per_second": self.heartbeat.recent.images_per_second,
        }
        self.progress.log_meter, self.heartbeat.recent = Meter(), Throughput()
        self._record("step", self.progress.epochs + 1, metrics)
        self._agree_on_stopping()

    def _close_epoch(self, is_whole: bool) -> None:
        """A score that only a stop has called for is provisional.

        The epoch is then saved as still open, so that a resumed run closes it as an unbroken one would.
        """
        progress, epoch = self.progress, self.progress.epochs + 1
        is_due = epoch % self.settings.eval_every_epochs == 0
        is_provisional = not is_whole or (self._is_cut_short and self._is_over() and not is_due)
        if is_provisional:
            self._save_last()
        meter, progress.epoch_meter = progress.epoch_meter, Meter()
        metrics = meter.means("train_") | progress.learning_rates
        if is_due or self._is_over():
            metrics |= as_metrics(self._validate())
        else:
            self.saver.adopt_latest()
        self.learner.schedule.observe(progress.step, metrics)
        metrics["peak_memory_mib"] = self.heartbeat.share_peak_memory(self.runtime.peak_memory_mib())
        ranks = self.heartbeat.take_rank_figures(meter.sums)
        details: Record = {"images": meter.count, "whole": is_whole, "provisional": is_provisional}
        call(self, "on_record", self.recorder.add("epoch", epoch, metrics, details | {"ranks": ranks}))
        self._agree_on_stopping()
        if not is_provisional:
            self._write_last()

    def _validate(self) -> dict[str, Score]:
        self.saver.adopt_latest()
        return self.evaluator.score(*{"val": None, self.settings.eval_split: None})

    def _test(self) -> None:
        best, path = Checkpoint(), self.run.folder.checkpoint("best")
        if self.runtime.world.is_leader and path.exists():
            with self.runtime.watchdog.during("reading best.pt"):
                best = load_checkpoint(path)
        if "task" in best:
            self.task.load_state_dict(best["task"])
        self.runtime.broadcast(self.task.state_dict().values())
        self.saver.adopt(best.get("model"))
        self.final_scores = self.evaluator.score("val", "test")
        self.heartbeat.share_peak_memory(self.runtime.peak_memory_mib())
        write_predictions(self.folder, self.final_scores, self.components.data, self.classes)
        self._record("final", self.progress.epochs, as_metrics(self.final_scores))
        val, test = (self.final_scores.get(split) for split in ("val", "test"))
        self.recorder.result |= {
            "val": val.metrics if val else None,
            "test": test.metrics if test else None,
            "best_epoch": best.get("epoch", self.progress.epochs),
        }
        if self.runtime.world.is_leader:
            scored = best.get("model") or self.evaluator.weights
            self.recorder.result["weights_hash"] = weights_hash(scored, self.task.state_dict())

    def _save_last(self) -> None:
        if not self.saver.is_up_to_date:
            self.saver.adopt_latest()
            self._write_last()

    def _write_last(self) -> None:
        self.saver.save_last()
        if self.recorder.is_due():
            self._update_result({})

    def _update_result(self, fields: Result) -> Result:
        if speed := self.heartbeat.steady.images_per_second:
            fields |= {"images_per_second": speed, "peak_memory_mib": self.heartbeat.peak_memory_mib}
        return self.recorder.update(fields | {"checkpoint_step": self.writer.last_step})

    def _record(self, kind: Literal["step", "epoch", "final"], epoch: int, metrics: Metrics) -> None:
        call(self, "on_record", self.recorder.add(kind, epoch, metrics))
