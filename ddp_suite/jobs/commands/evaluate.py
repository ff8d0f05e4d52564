"""`ddp-suite evaluate`."""

from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from ddp_suite import data
from ddp_suite.backends.runtime import Runtime
from ddp_suite.checking import settings
from ddp_suite.data import Source
from ddp_suite.data.readers.shards import is_pattern
from ddp_suite.data.settings import DatasetSettings
from ddp_suite.jobs.building.from_checkpoint import (
    TrainedSettings,
    checkpoint_of,
    trained_model,
    trained_task,
)
from ddp_suite.jobs.building.from_config import data_builder, instantiate_backend
from ddp_suite.jobs.commands.trained import REQUIRED, Trained
from ddp_suite.jobs.config.composing import fresh_folder
from ddp_suite.jobs.config.search_path import shipped
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.rank import Runner
from ddp_suite.jobs.ranks.running import run_job
from ddp_suite.launch.signals import StopRequest
from ddp_suite.models.trial import try_model
from ddp_suite.reports.classes import class_table, write_class_report
from ddp_suite.reports.scores import describe_score
from ddp_suite.reports.sheets import draw_sheet
from ddp_suite.runs import outputs
from ddp_suite.runs.config import Config
from ddp_suite.runs.files import write_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job, refusal_of
from ddp_suite.runs.logs import JobLog, log
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.records import FORMAT_VERSION
from ddp_suite.training.evaluation import EvalLoader, Score, score
from ddp_suite.training.predictions import mistakes, write_predictions
from ddp_suite.training.scored_split import split_to_score
from ddp_suite.training.settings import TrainerSettings


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(TrainedSettings):
    split: Literal["train", "val", "test"] | None = None
    batch_size: PositiveInt


def evaluate(typed: list[str], process: Process) -> int:
    trained = Trained("evaluate", typed)
    trainer = settings(TrainerSettings, "trainer", trained.stored["trainer"])
    config = trained.configure(
        EvaluateSettings,
        backend=shipped("backend/auto"),
        loader=shipped("config")["loader"],
        dataset=_stored_dataset(trained) | {"score_seen": False},  # The run's was about its starting weights.
        **trained.task_sections(with_metrics=True),
        batch_size=trainer.evaluation_batch_size(trainer.batch_size),
        output=fresh_folder("evaluate"),
    )
    wanted = EvaluateSettings.of(config)
    folder = RunFolder(Path(wanted.output).absolute())
    refusal = refusal_of(lambda: wanted.check_outputs(outputs.of_evaluation(folder.path)))
    typed_root = frozenset({"dataset.root"} if trained.arguments.value("dataset.root") else ())
    job = Job(config, folder, trained.arguments.command, refusal=refusal, typed=typed_root)
    has_same_subset = config["dataset"].get("max_images") == trained.stored["dataset"].get("max_images")
    inherits_subset = has_same_subset and not trained.arguments.value("dataset.max_images")
    _, outcome = run_job(job, partial(EvaluateRunner, inherits_subset=inherits_subset), process)
    return outcome.exit_status


def _stored_dataset(trained: Trained) -> Config:
    """The checkpoint says which data and how it was cut, but not where to download from, or to."""
    sources = [
        f"ddp_suite.data.{name}" for name in data.__all__ if name.islower() and name != "torch_datasets"
    ]
    section = trained.section("dataset", sources)
    if trained.stored.get("from_code"):  # The data must be named again, and is then cut as it was.
        return asdict(settings(DatasetSettings, "dataset", trained.stored["dataset"])) | {"root": "data"}
    if section.get("_target_") not in sources:  # Trusted, so taken as it is.
        return section
    ours = shipped(f"dataset/{section['_target_'].rpartition('.')[2]}")
    kept = {
        k: v
        for k, v in section.items()
        if k != "mirrors" and (k != "root" or Path(v).exists() or is_pattern(v))
    }
    mirrors = {"mirrors": ours["mirrors"]} if "mirrors" in ours else {}
    return {"root": "data" if mirrors or ours["_target_"].endswith(".digits") else REQUIRED} | kept | mirrors


class EvaluateRunner(Runner):
    def __init__(self, job: Job, process: Process, inherits_subset: bool) -> None:
        self._job = job
        self._inherits_subset = inherits_subset
        self.backend = instantiate_backend(job.config["backend"])
        self.data = data_builder(job)
        self._settings = EvaluateSettings.of(job.config)

    def build(self, ranks: int, source: Source | None) -> None:
        config = self._job.config
        whole = self.data.read()
        checkpoint = checkpoint_of(config, (self.data, whole))
        self._model = trained_model(config, checkpoint, self.backend)
        self._split, self._data = split_to_score(
            self.data, whole, checkpoint, self._settings.split, self._inherits_subset
        )
        try_model(self._model, self._data.preprocessing, len(checkpoint["classes"]), self.backend)
        self._task = trained_task(config, checkpoint, len(self._data.splits[self._split]))

    def run(self, runtime: Runtime, stop: StopRequest, job_log: JobLog) -> Outcome:
        stop.end_on_signal()  # There is nothing to save.
        loader = self._data.loader(self._split, runtime.device, runtime.cores)
        folder = self._job.folder.path
        model = runtime.place(self._model)
        task = self._task.to(runtime.device)
        with closing(EvalLoader(loader, self._settings.batch_size, runtime.world)) as passes:
            found = score(model, task, passes, runtime)
        if runtime.world.is_leader:
            with outputs.of_evaluation(folder).writing():
                self._write(folder, found, runtime)
            scores = describe_score(found.metrics, found.metrics)
            log.info("%s: %s\nFolder: %s", self._split.capitalize(), scores, folder)
        return Outcome()

    def _write(self, folder: Path, found: Score, runtime: Runtime) -> None:
        classes = self._task.classes
        record = {"format_version": FORMAT_VERSION, "checkpoint": self._settings.origin(self._job.config)}
        used = {"world_size": runtime.world.size, "backend": runtime.describe()}
        write_json(folder / "evaluation.json", record | {"split": self._split} | found.metrics | used)
        if labels := found.true_and_predicted():
            write_class_report(folder, self._split, classes, *labels)
            log.info("%s", class_table(classes, *labels))
        scored = {self._split: found}
        write_predictions(folder, scored, self._data, self._task)
        draw_sheet(
            folder / "mistakes.png", mistakes(scored, self._data.images, classes), self._data.preprocessing
        )
