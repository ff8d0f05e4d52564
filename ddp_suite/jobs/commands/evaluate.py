"""`ddp-suite evaluate`."""

from dataclasses import asdict
from pathlib import Path

from ddp_suite import data
from ddp_suite.data.builder import DatasetSettings
from ddp_suite.jobs.building.checking import settings
from ddp_suite.jobs.commands.trained import REQUIRED, Trained
from ddp_suite.jobs.config.arguments import tidy
from ddp_suite.jobs.config.composing import fresh_folder, shipped, with_absolute_paths
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.ranks.starting import run_job
from ddp_suite.runs.config import Config
from ddp_suite.training.settings import TrainerSettings


def evaluate(typed: list[str]) -> int:
    arguments = tidy("evaluate", typed)
    trained = Trained(arguments)
    trainer = settings(TrainerSettings, "trainer", trained.stored["trainer"])
    config = trained.configure(
        "backend",
        "loader",
        dataset=_stored_dataset(trained),
        split=None,
        batch_size=trainer.evaluation_batch_size(trainer.batch_size),
        output=fresh_folder("evaluate"),
    )
    is_inherited = config["dataset"].get("max_images") == trained.stored["dataset"].get("max_images")
    config["inherits_max_images"] = is_inherited and not arguments.value("dataset.max_images")
    folder = str(Path(config["output"]).absolute())
    job = Job("evaluate", with_absolute_paths(config, Path.cwd()), folder, arguments.command)
    return run_job(job, lambda job: job)[1].exit_status


def _stored_dataset(trained: Trained) -> Config:
    """The checkpoint says which data and how it was cut, but not where to download from, or to."""
    sources = [f"ddp_suite.data.{source}" for source in data.__all__ if source.islower()]
    section = trained.section("dataset", sources)
    if trained.stored.get("from_code"):  # The data must be named again, and is then cut as it was.
        return asdict(settings(DatasetSettings, "dataset", trained.stored["dataset"])) | {"root": "data"}
    if not section:
        return {}
    if section["_target_"] not in sources:  # Trusted, so taken as it is.
        return section
    ours = shipped(f"dataset/{section['_target_'].rpartition('.')[2]}")
    kept = {
        key: value
        for key, value in section.items()
        if key != "mirrors" and (key != "root" or Path(value).exists())
    }
    mirrors = {"mirrors": ours["mirrors"]} if "mirrors" in ours else {}
    return {"root": "data" if mirrors or ours["_target_"].endswith(".digits") else REQUIRED} | kept | mirrors
