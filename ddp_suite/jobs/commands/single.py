"""One training job, new or resumed, as Hydra's task function runs it."""

import sys
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ddp_suite.checking import settings
from ddp_suite.errors import JobError, UserError, some
from ddp_suite.jobs.config.arguments import Arguments, parse, quote
from ddp_suite.jobs.config.composing import compose
from ddp_suite.jobs.config.errors import explaining_config_errors
from ddp_suite.jobs.config.given import changes_to_stored, escaped, use_stored_config
from ddp_suite.jobs.config.hydra_callback import JobFailed
from ddp_suite.jobs.config.resolving import job_config, typed_keys
from ddp_suite.jobs.config.search_path import hydra_runtime, job_overrides
from ddp_suite.jobs.process import Process
from ddp_suite.launch.importing import importing_for_good
from ddp_suite.launch.local import Ending
from ddp_suite.reports.outcome import announce
from ddp_suite.runs import resuming
from ddp_suite.runs.config import flatten, is_under, without_free_keys
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import OF_EACH_HOST, Job
from ddp_suite.runs.logs import log
from ddp_suite.tracking.background import finish_tracking
from ddp_suite.tracking.destination import Destination


def read_job(composed: DictConfig, command: str, swept: Collection[str] = ()) -> Job:
    node = HydraConfig.get()
    with explaining_config_errors():
        config = job_config(composed, node)
    if config["resume"] not in (None, "auto"):
        raise UserError("Give resume=RUN_DIR on the command line. A file can only say `resume: auto`.")
    claim = resuming.continued_run if config["resume"] else resuming.new_run
    config["resume"] = None
    folder = RunFolder(Path(hydra_runtime(node)["output_dir"]))
    typed = typed_keys(composed, job_overrides(node), swept)
    return Job(config, folder, command, claim, given=flatten(without_free_keys(config)), typed=typed)


def train_job(job: Job, process: Process) -> tuple[Job, Ending]:
    is_leader = process.placement.is_leader
    if is_leader and (destination := settings(Destination, "mlflow", job.config["mlflow"])).enabled:
        process.sender.start(destination)
    if is_leader and "torch" not in sys.modules:
        log.info("Starting: loading torch, and then the data.")
    with importing_for_good():  # Only now: the sender imports MLflow meanwhile.
        from ddp_suite.jobs.building.from_config import instantiate_parts
        from ddp_suite.jobs.ranks.running import run_job
        from ddp_suite.jobs.ranks.train import TrainingWork

    job, ending = run_job(job, partial(TrainingWork, make_parts=instantiate_parts), process, may_restart=True)
    # The parent and the folder each know a part of how the run ended.
    if is_leader and ending.exit_status:
        status = ending.exit_status
        cause = ending.unreported_cause or "A rank ended without a word."
        job.folder.close_if_abandoned("interrupted" if status > 128 else "failed", cause)
    elif is_leader and not job.is_done:
        ending = replace(ending, late_signal=ending.late_signal or job.folder.read_result()["signal"] or 0)
    return job, ending


def failure(job: Job, ending: Ending) -> JobFailed:
    error = job.folder.read_result().get("error")
    return JobFailed(error or f"The job ended with status {ending.exit_status}.")


class SingleRun:
    def __init__(self, arguments: Arguments, process: Process, started: float) -> None:
        self._arguments, self._process, self._started = arguments, process, started
        self._outcome: tuple[Job, Ending] | JobError = JobError("Hydra did not run the job.")
        self._changes: dict[str, str] | None = None
        self._refusal: UserError | None = None
        path = arguments.value("resume")
        self.overrides = arguments.overrides
        if path is not None and path != "auto":
            self.overrides = self._resume(Path(path).absolute())

    def _resume(self, path: Path) -> list[str]:
        """The run's own config with the typed changes. Only rank 0 may be able to see its folder."""
        arguments = self._arguments
        typed = {parse(text).key_or_group: text for text in arguments.overrides}
        del typed["resume"]
        fixed = {"--multirun", "--config-name", "--config-path", "experiment", "hydra.run.dir"}
        if found := fixed & {*arguments.flags, *typed}:
            raise UserError(f"resume=RUN_DIR keeps its folder and config: leave out {some(sorted(found))}.")
        self._changes = typed
        try:
            if self._process.placement.is_leader:
                run = resuming.run_to_resume(path)
                stored = resuming.config_after_a_move(run)
                picked = parse(typed.get("callbacks", "callbacks=[]")).value()
                added = [picked] if isinstance(picked, str) else picked if isinstance(picked, list) else []
                use_stored_config(stored, [*arguments.added_callbacks, *map(str, added)], arguments.overrides)
                changes = [t for t in arguments.overrides if not t.startswith(("resume=", "callbacks="))]
                overrides = changes_to_stored(changes, stored["choices"])
                with explaining_config_errors(overrides):
                    compose(overrides)
                return [*overrides, "resume=auto", f"hydra.run.dir={quote(escaped(str(run.path)))}"]
        except UserError as error:
            if self._process.placement.world_size == 1:
                raise
            self._refusal = error  # The other ranks must hear of it, or they would wait.
        return [text for key, text in typed.items() if _is_own(key)]

    def run(self, composed: DictConfig) -> float:
        try:
            job = replace(read_job(composed, self._arguments.command), started=self._started)
            if self._changes is not None:
                own = {k: v for k, v in flatten(job.config).items() if k in self._changes and _is_own(k)}
                claim = self._refuse if self._refusal else job.claim
                job = replace(job, given=self._changes | own, claim=claim)
            self._outcome = job, ending = train_job(job, self._process)
        except JobError as error:
            self._outcome = error
            raise JobFailed(str(error)) from error
        if ending.exit_status:
            raise failure(job, ending)
        return 0

    def _refuse(self, job: Job) -> Job:
        raise self._refusal or JobError()

    def end(self, process: Process, crash: BaseException | None = None) -> int:
        if crash:
            return 1
        if isinstance(self._outcome, JobError):
            raise self._outcome
        job, ending = self._outcome
        if process.placement.is_leader and job.is_done:
            announce(job.folder, job.earlier, was_done=True)
        elif process.placement.is_leader and ending.exit_status != UserError.exit_status:
            destination = settings(Destination, "mlflow", job.config["mlflow"])
            finish_tracking(process.sender, [job.folder], destination)
        return ending.exit_status


def _is_own(key: str) -> bool:
    return is_under(key, (*OF_EACH_HOST, "backend.timeout"))
