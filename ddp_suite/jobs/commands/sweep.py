"""A `--multirun`: each job's folder and outcome, and the summary at the end.

`run` may be called in another process or on another host, so jobs report through the sweep's folder.
"""

import secrets
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from pydantic import NonNegativeFloat

from ddp_suite.checking import settings
from ddp_suite.errors import JobError, UserError
from ddp_suite.jobs.commands.single import failure, read_inputs, read_job, train_job
from ddp_suite.jobs.config.arguments import Arguments
from ddp_suite.jobs.config.composing import fixed_by_recipe, grid_size, most_ranks, swept_keys
from ddp_suite.jobs.config.hydra_callback import JobFailed
from ddp_suite.jobs.config.resolving import resolved
from ddp_suite.jobs.config.search_path import hydra_runtime, job_overrides, shipped
from ddp_suite.jobs.config.space import MOST_JOBS
from ddp_suite.jobs.process import Process
from ddp_suite.launch.host_share import share_of_host
from ddp_suite.launch.requeueing import hearing_signals, requeue_if_preempted
from ddp_suite.reports.announce import announce_sweep
from ddp_suite.reports.scores import check_margin
from ddp_suite.runs.config import as_typed, shortened
from ddp_suite.runs.credentials import hide_credentials
from ddp_suite.runs.environment import installed_version
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job, Start
from ddp_suite.runs.logs import log, log_to_console
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.records import Result, higher_is_better
from ddp_suite.runs.sweep import SweepCommand, SweeperKind, SweepFolder
from ddp_suite.tracking.background import finish_tracking, undelivered
from ddp_suite.tracking.destination import Destination

_WORST = 1e30  # Hydra's Optuna sweeper cannot take NaN.
_SWEEPERS: dict[str, SweeperKind] = {"BasicSweeper": "grid", "HalvingSweeper": "halving"}


@dataclass(frozen=True)
class SweepSettings:
    fail_fast: bool = False
    objective: str = "val_accuracy"
    margin: NonNegativeFloat | None = None


@dataclass(frozen=True)
class Round:
    """What is asked of the jobs that are launched together."""

    pause_at: float | None = None
    scores_test: bool = False
    logs_model: bool = False


class SweepStopped(BaseException):
    """Not an Exception, because Hydra would catch that and start the next job."""


def sweeper_of(composed: DictConfig) -> SweeperKind:
    return _SWEEPERS.get(composed.hydra.sweeper._target_.rpartition(".")[2], "search")


class Sweep:
    def __init__(self, path: Path, first: DictConfig, arguments: Arguments, process: Process) -> None:
        sweeper = first.hydra.sweeper
        launcher = first.hydra.launcher
        placement = process.placement
        kind = sweeper_of(first)
        self._process = process if launcher._target_.endswith("BasicLauncher") else None
        """None if Hydra's launcher runs the jobs elsewhere."""
        self._is_submitit = "submitit" in launcher._target_
        if kind == "grid" and (size := grid_size(first, arguments.overrides)) > MOST_JOBS:
            raise UserError(f"This sweep has {size:,} jobs, which is over the limit of {MOST_JOBS:,}.")
        if placement.world_size > 1 and (kind == "search" or not self._process):
            raise UserError(
                f"Under {placement.launcher} every rank steps through the sweep itself, so it must be a "
                "plain grid or halving. Start other sweepers and Hydra launchers without it, and set "
                "backend.nproc."
            )
        _check_study_storage(sweeper)
        sections = resolved(first, Path.cwd(), only=("mlflow", "sweep"))
        self._settings = settings(SweepSettings, "sweep", sections["sweep"])
        self._destination = settings(Destination, "mlflow", sections["mlflow"])
        self._folder = SweepFolder(path)
        self._launches = [secrets.token_hex(4)]
        """One for each round."""
        self._round = Round(scores_test=True, logs_model=True)
        self._draws = self._destination.enabled or bool(OmegaConf.select(first, "callbacks.plots"))
        keys = swept_keys(first, arguments.overrides)
        as_one_run = fixed_by_recipe(first, arguments.overrides)
        as_one_run += ["hydra.mode=RUN"] if "MULTIRUN" in str(first.hydra.mode) else []
        launched_by = placement.launcher if placement.world_size > 1 else None
        self._command = SweepCommand(arguments.command, path, kind, keys, as_one_run, launched_by)
        self._named_keys = keys
        self._most_ranks = max(most_ranks(first, arguments.overrides), placement.world_size)
        self._direction = str(sweeper.get("direction", ""))
        self._side_by_side = launcher.get("n_jobs", 1)
        self.is_leader = placement.is_leader
        self._stop_signal = 0
        self._refusal = ""
        self._check_objective(Result())
        check_margin(self._settings.margin or 0, self._settings.objective)
        if self._side_by_side < 1:
            raise UserError("Say how many jobs share the host's cores and devices: hydra.launcher.n_jobs=2.")

    @property
    def _launch(self) -> str:
        return self._launches[-1]

    @contextmanager
    def holding_its_folder(self) -> Iterator[None]:
        """Two sweeps at once would give their jobs the same folders."""
        folder = self._folder
        folder.refuse_files_in_the_way()
        with RunFolder(folder.path).locked():
            keys = ", ".join(self._command.swept_keys)
            name = self._destination.run_name or f"sweep {keys or folder.path.name}"
            started = folder.read().get("started", time.time())
            folder.update(name=name, status="running", command=self._command.text, started=started)
            folder.update(margin=self._settings.margin)
            folder.index_earlier_runs(self._launch)
            yield

    def _check_objective(self, result: Result) -> None:
        """A job's result says which way is better for a metric that we do not know."""
        objective = self._settings.objective
        if not objective.startswith("val_"):
            raise UserError(f"sweep.objective={objective} must be a validation metric, such as val_accuracy.")
        higher = higher_is_better(result).get(objective.removeprefix("val_"))
        wanted = "maximize" if higher else "minimize"
        if self._direction and higher is not None and wanted not in self._direction:
            raise UserError(f"sweep.objective={objective} needs hydra.sweeper.direction={wanted}.")

    def run(self, composed: DictConfig) -> float:
        """Hydra's task function. Returns the objective."""
        node = HydraConfig.get()
        here = self._process
        has_failed = self._settings.fail_fast and self._folder.has_failed(self._launch)
        try:
            if here and (has_failed or self._stop_signal or self._refusal or here.guard.failure):
                raise SweepStopped
            if has_failed:
                raise self._scored(JobFailed("Skipped, since an earlier job has failed."))
            if hydra_runtime(node)["cwd"] not in sys.path:
                sys.path.append(hydra_runtime(node)["cwd"])  # For the user's own modules.
            with nullcontext(here) if here else closing(Process()) as process:
                return self._run_job(composed, process)
        finally:
            with suppress(OSError):  # Hydra made it, but an earlier launch may have put the job elsewhere.
                Path(hydra_runtime(node)["output_dir"]).rmdir()

    def _run_job(self, composed: DictConfig, process: Process) -> float:
        node = HydraConfig.get()
        is_leader = process.placement.is_leader
        log_to_console(is_leader)
        given = {override.key_or_group: override.value() for override in job_overrides(node)}
        swept = (f"{key}={shortened(as_typed(given[key]))}" for key in self._named_keys if key in given)
        name = hide_credentials(" ".join(swept))
        log.info("\nJob %d: %s", node.job.num, name)
        job = Job({}, RunFolder(Path(hydra_runtime(node)["output_dir"])), self._command.text)
        try:
            # sync=exact needs a shard for each rank, and jobs have the same bits only with the same shards.
            shards = OmegaConf.select(composed, "sync.shards", throw_on_resolution_failure=False)
            if "sync.shards" not in given and shards == shipped("sync/exact")["shards"] < self._most_ranks:
                composed.sync.shards = self._most_ranks
                log.info("sync.shards=%d, for the most ranks in this sweep.", self._most_ranks)
            job = read_job(composed, self._command.text, self._command.swept_keys)
            sweep_id = self._folder.read().get("id")
            job = replace(job, start=Start.RESUME, name=name, sweep_id=sweep_id)
            job = replace(job, pause_at=self._round.pause_at, scores_test=self._round.scores_test)
            if not self._round.logs_model:
                job.config["mlflow"] |= {"log_model": False, "register_as": None}
            if is_leader and self._process:
                process.sender.follow(self._folder.path, self._destination)
            if is_leader:
                inputs = cache(partial(read_inputs, job, process))
                job = replace(job, folder=self._folder.folder_for(job, self._launch, inputs))
            with (
                share_of_host(self._folder.launch_folder(self._launch), self._side_by_side) as share,
                hearing_signals() if self._is_submitit else nullcontext() as heard,
            ):
                process.placement = replace(process.placement, share=share)
                job, outcome = train_job(job, process)
                if not outcome.is_finished and heard:
                    requeue_if_preempted(heard)
        except JobError as refusal:
            log.error("%s", refusal)
            outcome = Outcome.of_error(refusal)
            if is_leader and job.config and self._folder.record_refusal(job, outcome):
                process.sender.follow(job.folder.path, self._destination)
        if job.is_done:
            log.info("Already %s, in %s.", "that far" if job.pause_at else "finished", job.folder.path)
            if is_leader and undelivered(job.folder):
                process.sender.follow(job.folder.path, self._destination)
        if is_leader or self._process:  # Other ranks' folder is their own, and gives their status.
            self._folder.report_job(self._launch, node.job.num, job.folder, self._status_of(outcome))
        self._stop_signal = outcome.signal
        if not outcome.is_finished:
            raise self._scored(failure(outcome))
        return self._objective(job.folder.read_result()) if is_leader else 0.0

    def _status_of(self, outcome: Outcome) -> int:
        return outcome.exit_status

    def _lacks_its_answer(self) -> bool:
        """Although no job has failed."""
        return False

    def _scored(self, error: JobFailed) -> JobFailed:
        error.objective = -_WORST if "maximize" in self._direction else _WORST
        return error

    def _objective(self, result: Result) -> float:
        value = (result["val"] or {}).get(self._settings.objective.removeprefix("val_"))
        try:
            self._check_objective(result)
            if self._command.sweeper == "search" and not result["val"]:
                raise UserError("A search is judged on validation, never on test. Set dataset.val_fraction.")
        except UserError as error:
            if not self._process:
                raise
            self._refusal = str(error)
        return self._scored(JobFailed()).objective if value is None else float(value)

    def _jobs(self) -> list[tuple[RunFolder, int]]:
        return [job for launch in self._launches for job in self._folder.jobs(launch)]

    def end(self, process: Process, crash: BaseException | None = None) -> int:
        jobs = self._jobs()
        stop_signal = signal.SIGINT if isinstance(crash, KeyboardInterrupt) else self._stop_signal
        worst = max({status for _, status in jobs} - {0}, key=lambda status: (status != 2, status), default=0)
        exit_status = 128 + stop_signal if stop_signal else worst or int(self._lacks_its_answer())
        if process.placement.is_leader and not self._folder.discard_if_unused():
            # A job with no config has no folder, though an earlier launch may have left one of its name.
            runs = [run for run, status in jobs if status != 2 or run.read_result().get("status") == "failed"]
            runs = [run for run in dict.fromkeys(runs) if run.read_result()]
            has_failed = exit_status or crash or self._refusal
            status = "interrupted" if exit_status > 128 else "failed" if has_failed else "finished"
            try:
                announce_sweep(self._command, runs, status, self._draws)
            finally:  # The jobs have ended, whatever becomes of their report.
                self._folder.update(status=status)
                for run in runs:
                    if run.read_result()["status"] == "dropped" and undelivered(run):
                        process.sender.follow(run.path, self._destination)
                process.sender.follow(self._folder.path, self._destination)
                finish_tracking(process.sender, runs, self._destination)
        if self._refusal:
            raise UserError(self._refusal)
        return exit_status


def _check_study_storage(sweeper: DictConfig) -> None:
    """Optuna 2 would end in a bare AssertionError, since it never commits its tables' version."""
    storage = sweeper.get("storage") if sweeper._target_.endswith("OptunaSweeper") else None
    if storage and not str(storage).startswith("redis"):
        optuna, sqlalchemy = (installed_version(name) or "" for name in ("optuna", "SQLAlchemy"))
        if optuna.startswith("2.") and not sqlalchemy.startswith("1."):
            raise UserError(
                f"hydra.sweeper.storage cannot work: Hydra's plugin needs Optuna {optuna}, which cannot use "
                f"SQLAlchemy {sqlalchemy}. Leave it out, or move to Hydra 1.4. "
                "To continue a search, repeat it with the same "
                "hydra.sweeper.sampler.seed and hydra.sweep.dir: finished trials are not trained again."
            )
