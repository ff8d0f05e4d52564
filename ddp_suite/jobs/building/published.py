"""A pretrained model or a file of weights, as the checkpoint that no run has written."""

from pathlib import Path

import torch

from ddp_suite.checking import checked_value, settings
from ddp_suite.data import Preprocessing, Source
from ddp_suite.data.builder import DataBuilder, DatasetSettings
from ddp_suite.data.readers.classes import listed_classes
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.building.from_config import ModelBuilder
from ddp_suite.models.imagenet_classes import class_namings
from ddp_suite.models.weights import are_for_colour, head_size, load_weights, own_preprocessing
from ddp_suite.runs.config import Config
from ddp_suite.runs.logs import log
from ddp_suite.training.checkpoint import Checkpoint, find_checkpoint, load_any_weights, load_checkpoint

_ANY_SHAPE = (224, 224)


def checkpoint_of(config: Config, data: tuple[DataBuilder, Source] | None = None) -> Checkpoint:
    """`data` is what will be scored, if anything."""
    if config["checkpoint"]:
        return load_checkpoint(find_checkpoint(Path(config["checkpoint"])))
    torch.set_num_threads(1)  # Ranks are yet to be forked.
    path, build = config["weights"], ModelBuilder.of(config["model"])
    found, origin = load_any_weights(Path(path)) if path else Checkpoint(), path or "the model"
    wanted = settings(DatasetSettings, "dataset", config["dataset"])
    # The first model tells what the weights are. Only then can the one that fits them be built.
    first = build(None, 3, wanted.shape if config["model"].get("pretrained") else _ANY_SHAPE, bool(path))
    state = found.get("model") or first.state_dict()
    count, known = head_size(first, state, origin), own_preprocessing(first)
    known = Preprocessing(**found["preprocessing"]) if "preprocessing" in found else known
    preprocessing = _preprocessing(known, wanted, data, path)
    model = build(count, preprocessing.channels, preprocessing.shape, True)
    if preprocessing.channels == 1 and are_for_colour(state, model):
        preprocessing = preprocessing.for_colour()
        model = build(count, 3, preprocessing.shape, True)
    load_weights(model, state, origin, may_renew_head=False)
    typed = checked_value("classes", config["classes"], list[str] | str | None)
    if (names := listed_classes(typed) if typed else found.get("classes")) and len(names) != count:
        raise UserError(f"classes has {len(names)} names, but the model has {count} outputs.")
    usual = class_namings(first, count) if config["model"].get("pretrained") else []
    return found | {
        "model": model.state_dict(),
        "classes": _classes([names] if names else usual, count, data and data[1].classes, bool(names)),
        "preprocessing": preprocessing.as_dict(),
        "config": {"dataset": {}},
        "data_fingerprint": "",
    }


def _preprocessing(
    known: Preprocessing | None, wanted: DatasetSettings, data: tuple[DataBuilder, Source] | None, path: str
) -> Preprocessing:
    is_stated = wanted.shape and wanted.mean and wanted.std
    lack = (
        f"{path} does not say how its images were prepared. For a published model's own way, add "
        "model.pretrained=true. Or set dataset.image_size, dataset.mean and dataset.std."
    )
    if data:
        builder, source = data
        if not (known or is_stated):
            log.warning("%s For now they come from the data.", lack)
        return builder.preprocessing(builder.cut(source), known)
    if not (known or is_stated):
        raise UserError(lack)
    channels = wanted.channels or max(len(wanted.mean or ()), len(wanted.std or ()))
    return wanted.applied_to(known or Preprocessing(1, (0,) * channels, (1,) * channels))


def _classes(namings: list[list[str]], count: int, of_data: list[str] | None, are_named: bool) -> list[str]:
    """The naming that has the data's classes. If nobody named the outputs, they may go by order."""
    namings = [*namings, list(map(str, range(count)))]
    if naming := next((names for names in namings if set(of_data or ()) <= set(names)), None):
        return naming
    assert of_data
    if are_named or len(of_data) != count:
        raise UserError(
            f"The model's {count} outputs ({some(namings[0], 3)}) are not the data's classes "
            f"({some(of_data, 3)}). Name the outputs in order with classes=[...] or classes=FILE."
        )
    log.warning(
        "The model's outputs are taken to be the data's classes in this order: %s.", some(of_data, 10)
    )
    return of_data
