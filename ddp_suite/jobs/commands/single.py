"""One training job, new or resumed, as Hydra's task function runs it."""

import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from ddp_suite.checking import settings
from ddp_suite.errors import JobError, UserError, some
from ddp_suite.jobs.config.arguments import Arguments, parse, quote, text_of
from ddp_suite.jobs.config.errors import explaining_config_errors
from ddp_suite.jobs.config.hydra_callback import JobFailed
from ddp_suite.jobs.config.resolving import finish_merging, job_config, resolved, typed_keys
from ddp_suite.jobs.config.search_path import hydra_runtime, job_overrides
from ddp_suite.jobs.config.stored import escaped, hand_to_hydra, is_hydras, merged, usable_again
from ddp_suite.jobs.process import Process
from ddp_suite.launch.importing import importing_for_good
from ddp_suite.launch.local import in_child
from ddp_suite.launch.watchdog import Sign
from ddp_suite.reports.announce import announce
from ddp_suite.runs import resuming
from ddp_suite.runs.config import flatten, without_free_keys
from ddp_suite.runs.credentials import scrubbed
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job, Start, refusal_of
from ddp_suite.runs.keys import Trait, has_trait
from ddp_suite.runs.logs import log
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.records import Result, has_same_inputs
from ddp_suite.tracking.background import finish_tracking
from ddp_suite.tracking.destination import Destination


def read_job(composed: DictConfig, command: str, swept: Collection[str] = ()) -> Job:
    node = HydraConfig.get()
    with explaining_config_errors():
        config = job_config(composed, node)
    if config["resume"] not in (None, "auto"):
        raise UserError("Give resume=RUN_DIR on the command line. A file can only say `resume: auto`.")
    start = Start.RESUME if config["resume"] else Start.NEW
    config["resume"] = None
    folder = RunFolder(Path(hydra_runtime(node)["output_dir"]))
    typed = typed_keys(composed, job_overrides(node), swept)
    return Job(config, folder, command, start, given=flatten(without_free_keys(config)), typed=typed)


def train_job(job: Job, process: Process) -> tuple[Job, Outcome]:
    is_leader = process.placement.is_leader
    if is_leader and (destination := settings(Destination, "mlflow", job.config["mlflow"])).enabled:
        process.sender.start(destination)
    if is_leader and "torch" not in sys.modules:
        log.info("Starting: loading torch, and then the data.")
    with importing_for_good():  # Only now: the sender imports MLflow meanwhile.
        from ddp_suite.jobs.ranks.runners import train_runner
        from ddp_suite.jobs.ranks.running import run_job

    job, outcome = run_job(job, train_runner, process)
    if is_leader and not outcome.is_finished:  # Rank 0 may have had no chance to write it.
        job.folder.close_if_abandoned(outcome)
    if is_leader and job.is_done and destination.asks_more_of(job.folder):
        _send_model_of_finished_run(job, process, destination)
    return job, outcome


def _send_model_of_finished_run(job: Job, process: Process, destination: Destination) -> None:
    import torch

    from ddp_suite.jobs.building.from_checkpoint import package_run
    from ddp_suite.jobs.ranks.agreement import job_timeout

    def package() -> None:
        torch.set_num_threads(1)  # A thread pool would hang in a fork.
        package_run(job.folder, job.config)

    if not destination.enabled:
        raise UserError("The model cannot go to MLflow with mlflow.enabled=False. Add mlflow.enabled=true.")
    if not job.folder.has_current_classifier():
        in_child(package, job_timeout(job))  # A sweep forks more ranks, so this process must run no model.
    process.sender.send_again(job.folder, destination)


def failure(outcome: Outcome) -> JobFailed:
    """For Hydra's callbacks."""
    return JobFailed(scrubbed(outcome.error or f"The job ended with status {outcome.exit_status}."))


def read_inputs(job: Job, process: Process) -> Result:
    """What tells a job's data and starting weights from others. A launcher's other ranks wait meanwhile."""
    import torch

    from ddp_suite.jobs.building.from_config import inputs_of
    from ddp_suite.jobs.ranks.agreement import rendezvous_settings

    method, timeout = rendezvous_settings(job.given or {})

    def read() -> Result:
        torch.set_num_threads(1)  # A thread pool would hang in a fork.
        child = process.for_own_rank(process.placement)
        with child.watched(timeout), child.watchdog.during("reading the data"):
            return inputs_of(job)

    process.meet(method, timeout)
    with process.watched(timeout), process.watchdog.during("reading the data", Sign.NONE):
        return in_child(read, timeout)


def _refusal_of_other_inputs(job: Job, process: Process) -> str | None:
    """`resume=auto` must not pass a finished run off as one on today's data, if that is still there."""
    with suppress(UserError):
        earlier = job.folder.read_result()
        is_done = earlier.get("status") == "finished" and (job := resuming.claim(job)).is_done
        if is_done and not has_same_inputs(earlier, read_inputs(replace(job, has_checkpoint=False), process)):
            return (
                f"{job.folder.path} holds a finished run on other data or from other weights. "
                "Choose another hydra.run.dir."
            )
    return None


class SingleRun:
    def __init__(self, arguments: Arguments, process: Process, started: float) -> None:
        self._arguments = arguments
        self._process = process
        self._started = started
        self._end: tuple[Job, Outcome] | JobError = JobError("Hydra did not run the job.")
        self._changes: list[Override] | None = None
        """What was typed beside `resume=RUN_DIR`."""
        self._refusal: str | None = None
        self.config_name = "config"
        self.hydras_overrides = arguments.overrides
        path = arguments.value("resume")
        if path is not None and path != "auto":
            self._resume(Path(path).absolute())

    def _resume(self, path: Path) -> None:
        arguments = self._arguments
        changes = self._changes = [each for each in arguments.overrides if each.key_or_group != "resume"]
        fixed = {"--multirun", "--config-name", "--config-path", "experiment", "hydra.run.dir"}
        if found := fixed & {*arguments.flags, *(override.key_or_group for override in changes)}:
            raise UserError(f"resume=RUN_DIR keeps its folder and config: leave out {some(sorted(found))}.")
        self.hydras_overrides = [override for override in changes if _is_each_ranks(override.key_or_group)]
        if self._process.placement.is_leader:
            self._refusal = refusal_of(partial(self._read_stored, path, changes))
        if self._refusal and self._process.placement.world_size == 1:
            raise UserError(self._refusal)

    def _read_stored(self, path: Path, changes: list[Override]) -> None:
        run = resuming.run_to_resume(path)
        config = usable_again(resuming.config_after_a_move(run), changes)
        with explaining_config_errors():
            stored = merged(config, changes, self._arguments.added_callbacks)
            finish_merging(stored, changes)
        self.config_name = hand_to_hydra(stored)
        folder = parse(f"hydra.run.dir={quote(escaped(str(run.path)))}")
        self.hydras_overrides = [*filter(is_hydras, changes), folder]

    @property
    def has_stored_config(self) -> bool:
        """Only rank 0 may be able to see the folder of the run that is resumed."""
        return self.config_name != "config"

    def run(self, composed: DictConfig) -> float:
        """Hydra's task function."""
        try:
            self._end = train_job(self._job(composed), self._process)
        except JobError as error:
            self._end = error
            raise JobFailed(str(error)) from error
        _, outcome = self._end
        if not outcome.is_finished:
            raise failure(outcome)
        return 0

    def _job(self, composed: DictConfig) -> Job:
        if self.has_stored_config:
            job = self._stored_job(composed)
        else:
            job = read_job(composed, self._arguments.command)
        job = replace(job, started=self._started)
        if self._changes is None:
            if job.start is Start.RESUME and self._process.placement.is_leader and not job.refusal:
                return replace(job, refusal=_refusal_of_other_inputs(job, self._process))
            return job
        given: dict[str, object] = {override.key_or_group: text_of(override) for override in self._changes}
        given |= {
            key: value for key, value in flatten(job.config).items() if key in given and _is_each_ranks(key)
        }
        return replace(job, start=Start.RESUME, given=given, refusal=self._refusal)

    def _stored_job(self, stored: DictConfig) -> Job:
        runtime = hydra_runtime(HydraConfig.get())
        with explaining_config_errors():
            config = resolved(stored, Path(runtime["cwd"]))
        folder = RunFolder(Path(runtime["output_dir"]))
        return Job(config, folder, self._arguments.command, typed=typed_keys(stored, self._changes or ()))

    def end(self, process: Process, crash: BaseException | None = None) -> int:
        if crash:
            return 1
        if isinstance(self._end, JobError):
            raise self._end
        job, outcome = self._end
        if process.placement.is_leader and outcome.status != "refused":
            destination = settings(Destination, "mlflow", job.config["mlflow"])
            if job.is_done:
                announce(job.folder, job.earlier, was_done=True)
            if not job.is_done or process.sender.has_sent_again:
                finish_tracking(process.sender, [job.folder], destination)
        return outcome.exit_status


def _is_each_ranks(key: str) -> bool:
    """A rank needs these before it can ask rank 0 for the rest."""
    return has_trait(key, Trait.OF_EACH_HOST) or key == "backend.timeout"
