"""A `--multirun`: each job's folder and outcome, and the summary at the end.

`run_job` may run in another process or on another host, so jobs report through the sweep's folder.
"""

import secrets
import shlex
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import JobError, UserError
from ddp_suite.jobs import resuming
from ddp_suite.jobs.building.checking import settings
from ddp_suite.jobs.commands.sweep_matching import folder_for
from ddp_suite.jobs.config.arguments import Arguments, parse
from ddp_suite.jobs.config.composing import with_absolute_paths
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log, log_to_console
from ddp_suite.jobs.outcome import finish_tracking, run_name
from ddp_suite.launch import launched, placement
from ddp_suite.launch.importing import importing_for_good
from ddp_suite.launch.sharing import share_of_host
from ddp_suite.runs.config import Config, hide_credentials
from ddp_suite.runs.folder import RunFolder, blank_result
from ddp_suite.runs.sweep import SweepFolder
from ddp_suite.tracking import background
from ddp_suite.tracking.destination import Destination

_WORST_LOSS = 1e30  # Hydra's Optuna sweeper cannot take NaN.


@dataclass(frozen=True)
class SweepSettings:
    fail_fast: bool = False
    objective: Literal["val_accuracy", "val_loss"] = "val_accuracy"


class SweepStopped(BaseException):
    """Not an Exception, because Hydra would catch that and start the next job."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def swept_keys(composed: DictConfig, overrides: list[str]) -> list[str]:
    in_file = [f"{key}={values}" for key, values in (composed.hydra.sweeper.get("params") or {}).items()]
    return list(
        dict.fromkeys(o.key_or_group for o in map(parse, in_file + overrides) if o.is_sweep_override())
    )


def _refuse_written_password(composed: DictConfig) -> None:
    """Hydra copies the config to multirun.yaml. An interpolation is copied as it is written."""
    uri = str(composed.mlflow.tracking_uri)
    if hide_credentials(uri) != uri and not OmegaConf.is_interpolation(composed.mlflow, "tracking_uri"):
        raise UserError("A sweep would save the password in mlflow.tracking_uri. Export MLFLOW_TRACKING_URI.")


@dataclass(frozen=True)
class Sweep:
    folder: SweepFolder
    command: str
    launch: str
    swept_keys: list[str]
    settings: SweepSettings
    destination: Destination
    is_leader: bool
    is_search: bool
    runs_jobs_here: bool
    side_by_side: int

    @classmethod
    def begin(cls, path: Path, first: DictConfig, arguments: Arguments, is_leader: bool) -> "Sweep":
        sweeper, launcher = first.hydra.sweeper, first.hydra.launcher
        is_grid, is_plain = (
            sweeper._target_.endswith("BasicSweeper"),
            launcher._target_.endswith("BasicLauncher"),
        )
        if (ranks := placement.detect()) and ranks.world_size > 1 and not (is_grid and is_plain):
            raise UserError(
                f"Under {ranks.launcher} every rank steps through the sweep itself, so it must be a "
                "plain grid. Start other sweepers and Hydra launchers without it, and set backend.nproc."
            )
        if RunFolder(path).holds_run():
            raise UserError(f"{path} holds a single run. Choose another hydra.sweep.dir.")
        _refuse_written_password(first)
        sections: Config = {
            key: OmegaConf.to_container(first[key], resolve=True) for key in ("mlflow", "sweep")
        }
        sweep = cls(
            SweepFolder(path),
            arguments.command,
            secrets.token_hex(4),
            swept_keys(first, arguments.overrides),
            settings(SweepSettings, "sweep", sections["sweep"]),
            settings(Destination, "mlflow", with_absolute_paths(sections, Path.cwd())["mlflow"]),
            is_leader,
            is_search=not is_grid,
            runs_jobs_here=is_plain,
            side_by_side=launcher.get("n_jobs", 1),
        )
        sweep._check_search(str(sweeper.get("direction", "")))
        if is_leader:
            name = sweep.destination.run_name or f"sweep {', '.join(sweep.swept_keys) or path.name}"
            started = sweep.folder.read().get("started", time.time())
            sweep.folder.update(name=name, status="running", command=arguments.command, started=started)
            if sweep.destination.enabled:
                background.start()
        return sweep

    def _check_search(self, direction: str) -> None:
        wanted = "maximize" if self.settings.objective == "val_accuracy" else "minimize"
        if direction and wanted not in direction:
            raise UserError(
                f"sweep.objective={self.settings.objective} needs hydra.sweeper.direction={wanted}."
            )
        if self.side_by_side < 1:
            raise UserError("Say how many jobs share the host's cores and devices: hydra.launcher.n_jobs=2.")

    def run_job(self, read_config: Callable[[], Config]) -> float:
        """Hydra's task function. Returns the objective, which is the worst possible if the job failed."""
        node, is_leader = HydraConfig.get(), placement.is_leader()
        log_to_console(is_leader)
        if self.settings.fail_fast and any(status for _, status in self.folder.jobs(self.launch)):
            return self._objective(None)
        given = {parse(text).key_or_group: parse(text).value() for text in node.overrides.task}
        name = hide_credentials(" ".join(f"{key}={given[key]}" for key in self.swept_keys if key in given))
        log.info("\nJob %d: %s", node.job.num, name)
        sweep_id = self.folder.read().get("id")
        job = Job("train", {}, node.runtime.output_dir, self.command, name, sweep_id)
        if is_leader and self.runs_jobs_here:
            self._follow(self.folder.path)
        job, exit_status, stop_signal = self._train(job, read_config, is_leader)
        if is_leader or self.runs_jobs_here:  # Other ranks' folder is their own, and gives their status.
            self.folder.report_job(self.launch, node.job.num, job.folder, exit_status)
        if is_leader:
            with suppress(OSError):  # Hydra made it, but an earlier launch may have put the job elsewhere.
                Path(node.runtime.output_dir).rmdir()
        if not self.runs_jobs_here:
            background.finish()
            launched.leave()
        elif stop_signal or (exit_status and self.settings.fail_fast):
            raise SweepStopped(stop_signal)
        return self._objective(job.folder if is_leader and not exit_status else None)

    def _train(self, job: Job, read_config: Callable[[], Config], is_leader: bool) -> tuple[Job, int, int]:
        with importing_for_good():
            from ddp_suite.jobs.ranks.starting import run_job

        try:
            job = replace(job, config=read_config() | {"resume": None})
            job = (
                replace(job, folder_path=str(folder_for(job, self.folder, self.launch).path))
                if is_leader
                else job
            )
            with share_of_host(self.folder.path / ".jobs" / self.launch, self.side_by_side):
                job, ending = run_job(job, resuming.continued_run)
        except JobError as error:
            log.error("%s", error)
            if is_leader and job.config:
                self._record_refusal(job, str(error))
            return job, error.exit_status, 0
        if job.is_done:
            log.info("Already finished, in %s.", job.folder.path)
            if is_leader and background.undelivered(job.folder):
                self._follow(job.folder.path)
        return job, ending.exit_status, ending.stop_signal

    def _record_refusal(self, job: Job, error: str) -> None:
        """A job that could not start still has its row in the summary and its child in MLflow."""
        if not job.folder.holds_run() or not job.folder.read_result().get("steps"):
            job.folder.write_config(job.config)
            identity = {"name": run_name(job), "sweep_id": job.sweep_id, "started": job.started}
            result = job.folder.read_result() or blank_result() | identity
            job.folder.write_result(result | {"status": "failed", "error": error})
            self._follow(job.folder.path)

    def _follow(self, path: Path) -> None:
        if self.destination.enabled:
            background.follow(path, self.destination)

    def _objective(self, run: RunFolder | None) -> float:
        val = run and run.read_result()["val"]
        if run and not val and self.is_search:
            raise UserError("A search is judged on validation, never on test. Set dataset.val_fraction.")
        if self.settings.objective == "val_loss":
            return float(val["loss"]) if val else _WORST_LOSS
        return float(val["accuracy"]) if val else 0.0

    def end(self, stop_signal: int, has_crashed: bool = False) -> int:
        jobs = self.folder.jobs(self.launch)
        statuses = {status for _, status in jobs} - {0}
        exit_status = (
            128 + stop_signal if stop_signal else max(statuses, key=lambda s: (s != 2, s), default=0)
        )
        if not self.is_leader:
            return exit_status
        # A job with no config has no folder, though an earlier launch may have left one of its name.
        runs = [run for run, status in jobs if status != 2 or run.read_result().get("status") == "failed"]
        runs = [run for run in runs if run.read_result()]
        if not any(self.folder.path.rglob("config.yaml")):  # No job ever started.
            shutil.rmtree(self.folder.path / ".jobs", ignore_errors=True)
            for name in ("sweep.json", "multirun.yaml"):
                (self.folder.path / name).unlink(missing_ok=True)
            return exit_status
        status = (
            "interrupted" if exit_status > 128 else "failed" if exit_status or has_crashed else "finished"
        )
        self._summarise(runs, status)
        self.folder.update(status=status)
        self._follow(self.folder.path)
        finish_tracking(runs, self.destination)
        return exit_status

    def _summarise(self, runs: list[RunFolder], status: str) -> None:
        from ddp_suite.reports.comparison import Comparison

        path = str(self.folder.path)
        if runs:
            comparison = Comparison(runs)
            comparison.write_csv(self.folder.summary_file)
            log.info("\n%s\n\nSummary: %s", comparison.as_text(), shlex.quote(str(self.folder.summary_file)))
            log.info("Charts: ddp-suite report %s", shlex.quote(path))
        if status == "interrupted":
            log.info("To go on, repeat the command with %s", shlex.quote(f"hydra.sweep.dir={path}"))
