"""What one rank does in a training job."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.bench.budget import steps_within
from ddp_suite.data import Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.errors import JobError, UserError, some
from ddp_suite.jobs.failures import OUT_OF_MEMORY, known_cause
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.rank import Runner
from ddp_suite.launch import elastic
from ddp_suite.launch.signals import Interrupted, StopRequest
from ddp_suite.reports.announce import announce
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import JobLog, log
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.records import Result
from ddp_suite.training import checkpointer, startup
from ddp_suite.training.checkpoint import Checkpoint
from ddp_suite.training.components import Components
from ddp_suite.training.memory import advice_on_memory, with_a_micro_batch_that_fits
from ddp_suite.training.probe import fit_probe
from ddp_suite.training.trainer import Run, Trainer


class TrainRunner(Runner):
    def __init__(
        self,
        job: Job,
        process: Process,
        backend: Backend,
        data: DataBuilder,
        build: Callable[[int, Source | None], Components],
    ) -> None:
        self._job = job
        self._process = process
        self.backend = backend
        self.data = data
        self._build = build
        self._started = time.monotonic() - (time.time() - job.started)
        self._folder_lock = ExitStack()  # Not a `with` block: a failure is recorded before it is let go.
        self._open_result: Result | None = None
        """From when the folder says `running` until the outcome is written."""
        self._trainer: Trainer | None = None
        self._checkpoint: Checkpoint | None = None
        self._damage: str | None = None

    def build(self, ranks: int, source: Source | None) -> Source:
        job = self._job
        self._components = self._build(ranks, source)
        if job.sweep_id:
            objective = job.config["sweep"]["objective"]
            self._components.check_monitor("sweep.objective", objective, needs_a_value=not job.scores_test)
        if not job.scores_test and self._components.settings.eval_split == "test":
            raise UserError("Halving scores only the winner on test. Leave out trainer.eval_split=test.")
        if job.has_checkpoint:
            startup.check_same_data(job, self._components)
        if job.has_checkpoint and self._process.placement.is_leader:
            self._checkpoint, self._damage = checkpointer.newest(job.folder, job.earlier["data_fingerprint"])
        return self._components.data.source

    def run(self, runtime: Runtime, stop: StopRequest, job_log: JobLog) -> Outcome:
        job = self._job
        self._refuse_other_data(runtime)
        checkpoint = runtime.world.broadcast(self._checkpoint)
        self._checkpoint = None
        if checkpoint:
            self._components.load_weights(checkpoint)
        earlier = job.earlier["micro_batch_size"] if checkpoint else None
        self._components = with_a_micro_batch_that_fits(self._components, runtime, earlier)
        result = startup.first_result(job, self._components, runtime, checkpoint)
        if runtime.world.is_leader:
            self._open_folder(runtime, job_log, result)
        self._open_result = result
        run_id = runtime.world.broadcast(result["id"])
        elastic.remember(job.key, elastic.RunNote(str(job.folder.path), run_id))
        with self._naming_a_size_that_fits(runtime):
            outcome, result = self._train(runtime, result, checkpoint, partial(self._stop_signal, stop))
        self._open_result = None
        with self._folder_lock:
            if runtime.world.is_leader:
                announce(job.folder, result)
        return outcome

    def _train(
        self, runtime: Runtime, result: Result, checkpoint: Checkpoint | None, stop_signal: Callable[[], int]
    ) -> tuple[Outcome, Result]:
        """A probe comes before the `Trainer`, whose optimizer and callbacks may copy the weights."""
        job = self._job
        probe = None
        if self._components.adapt.probes and not checkpoint:
            try:
                probe = fit_probe(self._components, runtime, stop_signal)
            except Interrupted as stop:
                outcome = Outcome("interrupted", f"Stopped by {stop.cause} during the probe.", stop.signal)
                if runtime.world.is_leader:
                    job.folder.write_outcome(outcome, result)
                return outcome, result | outcome.as_result()
            result["probe_penalty"] = probe.penalty
        self._plan_steps(runtime, result)
        state = checkpoint["training"] if checkpoint else None
        run = Run(job.folder, job.config, result, state, stop_signal, probe, job.pause_at)
        self._trainer = Trainer(self._components, runtime, run)
        outcome = self._trainer.fit()
        self._trainer.end(outcome)
        return outcome, self._trainer.result

    def _plan_steps(self, runtime: Runtime, result: Result) -> None:
        """A resumed run keeps its plan."""
        components = self._components
        steps = components.settings.step_budget
        if components.settings.time_budget and components.adapt.takes_steps:
            left = partial(self._seconds_left, "time_budget")
            steps = result.get("step_budget") or steps_within(
                components, runtime, left, self._job.folder.path
            )
            log.info(
                "Planned: %s steps, or %.3g epochs. To repeat the run, give trainer.step_budget=%d instead.",
                *(f"{steps:,}", steps / result["steps_per_epoch"], steps),
            )
            planned = replace(components.settings, time_budget=None, step_budget=steps)
            self._components = replace(components, settings=planned)
        result.pop("step_budget", None)
        if steps:
            result["step_budget"] = steps

    @contextmanager
    def _naming_a_size_that_fits(self, runtime: Runtime) -> Iterator[None]:
        free_bytes = 0
        with suppress(RuntimeError, OSError):  # Some of Intel's drivers do not tell.
            free_bytes = runtime.free_memory()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            # One rank cannot try a pass alone through SyncBatchNorm.
            if known_cause(error, None) is not OUT_OF_MEMORY or runtime.sync_batchnorm:
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            if advice := advice_on_memory(self._components, runtime, free_bytes):
                raise JobError(advice) from error
            raise

    def _seconds_left(self, key: Literal["time_limit", "time_budget"]) -> float:
        return self._components.settings.seconds(key) - (time.monotonic() - self._started)

    def _stop_signal(self, stop: StopRequest) -> int:
        is_out_of_time = self._seconds_left("time_limit") < 0
        return stop.signal or (int(signal.SIGALRM) if is_out_of_time else 0)

    def record_failure(self, failure: Outcome) -> None:
        folder = self._job.folder
        with self._folder_lock:
            if not self._open_result:
                return
            if self._job.will_restart and failure.status == "failed":  # So the run has not ended.
                folder.write_result(folder.read_result() | {"error": failure.error})
            elif self._trainer:
                self._trainer.end(failure)
            else:
                folder.write_outcome(failure, self._open_result)

    def _refuse_other_data(self, runtime: Runtime) -> None:
        fingerprints = runtime.world.all_gather(self._components.data.content_fingerprint)
        if odd := [rank for rank, theirs in enumerate(fingerprints) if theirs != fingerprints[0]]:
            raise UserError(f"Rank {some(odd)} has other data than rank 0. Is the copy on its host whole?")

    def _open_folder(self, runtime: Runtime, job_log: JobLog, result: Result) -> None:
        job = self._job
        with runtime.watchdog.during("opening the run's folder"):
            self._folder_lock.enter_context(job.folder.locked())
            startup.check_untouched(job)
            job_log.start_writing()
            if self._damage:
                checkpointer.set_damaged_aside(job.folder, self._damage)
            startup.begin_record(job, self._components, self.backend, runtime, result)
