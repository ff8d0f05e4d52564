"""Labelling files with a trained model."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from torch import Tensor, nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data import FileImages, Preprocessing, Source
from ddp_suite.data.cache import find_broken
from ddp_suite.data.labels import as_text
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.readers.listing import DiskFolder
from ddp_suite.errors import UserError
from ddp_suite.runs.logs import log
from ddp_suite.tasks import Task
from ddp_suite.training.evaluation import Passes, forward_passes
from ddp_suite.training.predictions import probability_columns


def files_to_label(place: Path, skip_broken: bool, preprocessing: Preprocessing) -> FileImages:
    if preprocessing.from_dataset == "float":
        raise UserError(
            "The model was trained on floats from a Dataset's own transform, which predict cannot apply to "
            "files. Use `ddp-suite evaluate` with a Dataset, or export the model and apply the transform."
        )
    if preprocessing.from_dataset:
        log.warning("The files are scaled, cropped and normalised. A Dataset's own transform is not applied.")
    if not place.exists():
        raise UserError(f"input={place} does not exist.")
    paths = DiskFolder(place).all_images() if place.is_dir() else [str(place)]
    if skip_broken:
        broken = set(find_broken(FileImages(paths, [0] * len(paths))))
        for sample in sorted(broken):
            log.warning("Skipping the broken file %s", paths[sample])
        paths = [path for sample, path in enumerate(paths) if sample not in broken]
    if not paths:
        raise UserError(f"There are no images in {place}.")
    return FileImages(paths, [0] * len(paths))


def label_files(
    model: nn.Module,
    task: Task,
    files: FileImages,
    preprocessing: Preprocessing,
    runtime: Runtime,
    batch_size: int,
    runners_up: int,
) -> list[list[object]]:
    """A table with its header: each file's likeliest classes, or for several labels every class."""
    count = min(1 + runners_up, len(task.classes))
    further = [f"{column}_{place}" for place in range(2, count + 1) for column in ("label", "confidence")]
    further = probability_columns(task.classes) if task.is_multilabel else further
    rows: list[list[object]] = [["path", "label", "confidence", *further]]
    data = PreparedData(Source(task.classes, files), {"input": files}, preprocessing)
    loader, model = data.loader("input", runtime.device, runtime.cores), runtime.place(model)
    with closing(Passes(loader, batch_size, runtime.world)) as passes:
        for samples, logits, _ in forward_passes(model, task.to(runtime.device), passes, runtime):
            probabilities = task.probabilities(logits).cpu()
            found = (
                _every_class(task, probabilities)
                if task.is_multilabel
                else _likeliest(task, probabilities, count)
            )
            for sample, cells in zip(samples, found, strict=True):
                rows.append(
                    [files.path(sample), *(round(c, 6) if isinstance(c, float) else c for c in cells)]
                )
    return rows


def _likeliest(task: Task, probabilities: Tensor, count: int) -> Iterator[list[object]]:
    top = probabilities.topk(count)
    for labels, shares in zip(top.indices.tolist(), top.values.tolist(), strict=True):
        yield [
            cell for label, share in zip(labels, shares, strict=True) for cell in (task.classes[label], share)
        ]


def _every_class(task: Task, probabilities: Tensor) -> Iterator[list[object]]:
    decided = task.decide({"probabilities": probabilities})
    labels, confidences = as_text(decided["labels"].numpy(), task.classes), decided["confidence"].tolist()
    for label, confidence, shares in zip(labels, confidences, probabilities.tolist(), strict=True):
        yield [label, confidence, *shares]
