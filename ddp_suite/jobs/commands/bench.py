"""`ddp-suite bench`."""

from dataclasses import asdict
from pathlib import Path

from ddp_suite.bench.settings import BenchSettings
from ddp_suite.errors import UserError, suggest
from ddp_suite.jobs.building.checking import settings
from ddp_suite.jobs.config.arguments import parse, tidy
from ddp_suite.jobs.config.composing import apply_overrides, fresh_folder, training_config
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.outcome import finish_tracking
from ddp_suite.jobs.ranks.bench import MEASURES
from ddp_suite.jobs.ranks.starting import run_job
from ddp_suite.launch.placement import is_leader
from ddp_suite.runs.bench import BenchFolder
from ddp_suite.tracking import background
from ddp_suite.tracking.destination import Destination


def bench(typed: list[str]) -> int:
    kind, *rest = typed or [""]
    if kind not in MEASURES:
        raise UserError(f"Say which benchmark, as in `ddp-suite bench loader`. {suggest(kind, MEASURES)}")
    arguments = tidy(f"bench {kind}", rest)
    own = [text for text in arguments.overrides if parse(text).key_or_group.startswith("bench.")]
    config = training_config([text for text in arguments.overrides if text not in own])
    config = apply_overrides(config | {"bench": asdict(BenchSettings())}, own)
    if config["resume"]:
        raise UserError("A benchmark has nothing to resume. Give the run's overrides instead.")
    destination = settings(Destination, "mlflow", config["mlflow"])
    folder = BenchFolder(Path(arguments.value("hydra.run.dir") or fresh_folder(f"bench_{kind}")).absolute())
    job = Job("bench", config, str(folder.path), arguments.command, name=kind)
    status = run_job(job, _in_free_folder)[1].exit_status
    if is_leader() and destination.enabled and not status:
        background.follow(folder.path, destination)  # Only now, so that it takes no core from the timing.
        finish_tracking([folder], destination)
    return status


def _in_free_folder(job: Job) -> Job:
    if job.folder.holds_run():
        raise UserError(
            f"{job.folder.path} already holds a run or a benchmark. Choose another hydra.run.dir."
        )
    return job
