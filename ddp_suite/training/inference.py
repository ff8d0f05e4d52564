"""Labelling files with a trained model."""

from contextlib import closing
from pathlib import Path

from torch import nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data import FileImages, Preprocessing, Source
from ddp_suite.data.cache import find_broken
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.readers.listing import DiskFolder
from ddp_suite.errors import UserError
from ddp_suite.runs.logs import log
from ddp_suite.tasks import Task
from ddp_suite.training.evaluation import EvalLoader, forward_passes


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
    """A table with its header."""
    header: list[object] = []
    rows: list[list[object]] = []
    data = PreparedData(Source(task.classes, files), {"input": files}, preprocessing)
    loader = EvalLoader(data.loader("input", runtime.device, runtime.cores), batch_size, runtime.world)
    with closing(loader):
        for samples, logits, _ in forward_passes(
            runtime.place(model), task.to(runtime.device), loader, runtime
        ):
            columns = task.prediction_table(logits, runners_up)
            header = ["path", *columns]
            for sample, *cells in zip(samples, *columns.values(), strict=True):
                rows.append([files.path(sample), *map(_rounded, cells)])
    return [header, *rows]


def _rounded(cell: object) -> object:
    return round(cell, 6) if isinstance(cell, float) else cell
