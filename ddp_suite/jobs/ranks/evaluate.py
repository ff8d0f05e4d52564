"""What one rank does for `ddp-suite evaluate`."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.images import Source
from ddp_suite.data.splits import cut
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.building.checking import checked_value
from ddp_suite.jobs.building.data import data_builder
from ddp_suite.jobs.building.model import trained_model
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log
from ddp_suite.jobs.outcome import describe_score
from ddp_suite.jobs.ranks.work import Work
from ddp_suite.launch.signals import StopRequest
from ddp_suite.models.trial import try_model
from ddp_suite.reports.classes import per_class, write_class_report
from ddp_suite.reports.comparison import format_table
from ddp_suite.runs.files import write_json
from ddp_suite.runs.folder import FORMAT_VERSION
from ddp_suite.training.checkpoint import find_checkpoint, load_checkpoint, stored_preprocessing
from ddp_suite.training.evaluation import Score, score

_MOST_CLASSES_SHOWN = 20


class EvaluationWork(Work):
    def __init__(self, job: Job) -> None:
        self._job, config = job, job.config
        self._batch_size = checked_value("batch_size", config["batch_size"], PositiveInt)
        wanted = checked_value("split", config["split"], Literal["train", "val", "test"] | None)
        checkpoint = load_checkpoint(find_checkpoint(Path(config["checkpoint"])))
        self._model = trained_model(config, checkpoint)
        data = data_builder(config, job.started)
        whole = data.read()
        source = data.cut(whole)
        is_other_data = source.fingerprint() != checkpoint["data_fingerprint"]
        is_same_place = data.settings.root == checkpoint["config"]["dataset"].get("root")
        if is_other_data and not is_same_place:
            # New images: none needs holding out, and the run's subset was one of other data.
            held_out = data.settings.val_fraction if wanted or whole.test else 0
            most = None if config["inherits_max_images"] else data.settings.max_images
            source = cut(whole, held_out, most, data.settings.split_seed)
        self._split = wanted or list(source.splits())[-1]
        if self._split not in source.splits():
            raise UserError(f"The data has no {self._split} split, only {some(source.splits())}.")
        if is_other_data and self._split == "val" and not whole.val:
            log.warning(
                "The data or its cut has changed, so this hold-out may have images that were trained on."
            )
        preprocessing = data.preprocessing(source, stored_preprocessing(checkpoint))
        try_model(self._model, preprocessing, len(checkpoint["classes"]))
        self._dataset = data.dataset(source, preprocessing, only=self._split)
        self._classes: list[str] = checkpoint["classes"]
        self._match_classes(source)

    def _match_classes(self, source: Source) -> None:
        """By name, so a class that the data lacks shifts nothing."""
        images, numbers = self._dataset.splits[self._split], {name: n for n, name in enumerate(self._classes)}
        present = [source.classes[label] for label in np.unique(images.labels)]
        if unknown := [name for name in present if name not in numbers]:
            raise UserError(f"The model was not trained on {some(unknown)}. It knows {some(self._classes)}.")
        images.labels = np.array([numbers.get(name, -1) for name in source.classes])[images.labels]

    def run(self, backend: Backend, runtime: Runtime, stop: StopRequest) -> int:
        stop.end_on_signal()  # There is nothing to save.
        loader = self._dataset.loader(self._split, runtime.device, runtime.cores)
        found = score(runtime.place(self._model), loader, self._batch_size, runtime)
        if runtime.team.is_leader:
            self._report(found, runtime)
        return 0

    def _report(self, found: Score, runtime: Runtime) -> None:
        folder, summary = Path(self._job.folder_path), found.summary()
        record = {"format_version": FORMAT_VERSION, "checkpoint": self._job.config["checkpoint"]}
        record |= {
            "split": self._split,
            **summary,
            "world_size": runtime.team.size,
            "backend": runtime.describe(),
        }
        write_json(folder / "evaluation.json", record)
        write_class_report(folder, self._split, self._classes, found.labels, found.predictions)
        rows = [row for row in per_class(self._classes, found.labels, found.predictions) if row[-1]]
        if len(rows) > _MOST_CLASSES_SHOWN:
            log.info("The %d classes with the lowest F1:", _MOST_CLASSES_SHOWN)
            rows = sorted(rows, key=lambda row: row[3])[:_MOST_CLASSES_SHOWN]
        cells = [[row[0], *(f"{ratio:.4f}" for ratio in row[1:4]), str(row[4])] for row in rows]
        log.info("%s", format_table([["class", "precision", "recall", "f1", "count"], *cells]))
        log.info("%s: %s\nFolder: %s", self._split.capitalize(), describe_score(summary), folder)
