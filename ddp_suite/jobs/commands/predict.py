"""`ddp-suite predict`."""

from collections.abc import Iterator
from pathlib import Path

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.cache import find_broken
from ddp_suite.data.dataset import Dataset
from ddp_suite.data.images import FileImages, Source
from ddp_suite.data.order import evaluation_shards
from ddp_suite.data.sources.listing import image_files
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.checking import checked_value
from ddp_suite.jobs.building.model import trained_model
from ddp_suite.jobs.building.recipe import build_backend
from ddp_suite.jobs.commands.trained import REQUIRED, Trained
from ddp_suite.jobs.config.arguments import tidy
from ddp_suite.jobs.logs import log
from ddp_suite.launch.placement import Placement
from ddp_suite.runs.config import Config
from ddp_suite.runs.files import write_csv
from ddp_suite.training.checkpoint import stored_preprocessing


def predict(typed: list[str]) -> int:
    trained = Trained(tidy("predict", typed))
    config = trained.configure(
        "backend", input=REQUIRED, output=REQUIRED, runners_up=2, batch_size=64, skip_broken=False
    )
    runners_up = checked_value("runners_up", config["runners_up"], NonNegativeInt)
    batch_size = checked_value("batch_size", config["batch_size"], PositiveInt)
    if Path(config["output"]).suffix.lower() != ".csv":
        raise UserError(f"output={config['output']} must be a .csv file.")
    model, backend = trained_model(config, trained.checkpoint), build_backend(config)
    files, classes = _files_to_predict(config), trained.checkpoint["classes"]
    dataset = Dataset(Source(classes, files), {"input": files}, stored_preprocessing(trained.checkpoint))
    count = min(1 + runners_up, len(classes))
    further = (f"{column}_{place}" for place in range(2, count + 1) for column in ("label", "confidence"))
    with backend.start(Placement(), None) as runtime:
        guesses = _guesses(runtime.place(model), dataset, runtime, batch_size, count)
        rows = [[files.path(sample), *cells] for sample, cells in enumerate(guesses)]
    write_csv(Path(config["output"]), [["path", "label", "confidence", *further], *rows])
    log.info("Wrote %d predictions to %s", len(files), config["output"])
    return 0


@torch.no_grad()
def _guesses(
    model: nn.Module, dataset: Dataset, runtime: Runtime, batch_size: int, count: int
) -> Iterator[list[object]]:
    """For each image, its likeliest classes, each followed by its confidence."""
    loader = dataset.loader("input", runtime.device, runtime.cores)
    for batch in loader.batches(evaluation_shards(len(loader), batch_size, 0, 1)):
        top = runtime.logits(model, batch.images).softmax(dim=1).topk(count)
        for labels, shares in zip(top.indices.tolist(), top.values.tolist(), strict=True):
            pairs = zip(labels, shares, strict=True)
            yield [cell for label, share in pairs for cell in (dataset.classes[label], round(share, 6))]


def _files_to_predict(config: Config) -> FileImages:
    place = Path(config["input"])
    if not place.exists():
        raise UserError(f"input={place} does not exist.")
    paths = image_files(place) if place.is_dir() else [str(place)]
    if checked_value("skip_broken", config["skip_broken"], bool):
        broken = set(find_broken(FileImages(paths, [0] * len(paths))))
        for sample in sorted(broken):
            log.warning("Skipping the broken file %s", paths[sample])
        paths = [path for sample, path in enumerate(paths) if sample not in broken]
    if not paths:
        raise UserError(f"There are no images in {place}.")
    return FileImages(paths, [0] * len(paths))
