"""From a checkpoint, a file of weights or a pretrained model to the model and the task that are scored."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from ddp_suite.backends import Backend, CpuGloo
from ddp_suite.checking import settings
from ddp_suite.data import Preprocessing, Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.readers.classes import listed_classes
from ddp_suite.data.readers.naming import is_number
from ddp_suite.data.settings import DatasetSettings
from ddp_suite.data.torch_images import TorchImages
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.building.from_config import instantiate_metrics, loss_target, task_target
from ddp_suite.jobs.building.model import IMAGENET_CLASSES, ModelBuilder, refuse_unknown_order
from ddp_suite.models.imagenet_classes import class_namings
from ddp_suite.models.trial import try_model
from ddp_suite.models.weights import head_size, load_weights, own_preprocessing
from ddp_suite.runs.config import Config
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log
from ddp_suite.runs.outputs import OVERWRITE_OR_MOVE, Outputs
from ddp_suite.tasks import Task
from ddp_suite.training.checkpoint import Checkpoint, find_checkpoint, load_any_weights, load_checkpoint
from ddp_suite.training.publishing import save_models_later

_ANY_SHAPE = (224, 224)
_Settings = TypeVar("_Settings", bound="TrainedSettings")


@dataclass(frozen=True, kw_only=True)
class TrainedSettings:
    """The keys that `evaluate`, `predict` and `export` share."""

    checkpoint: str | None = None
    weights: str | None = None
    classes: list[str] | str | None = None
    """The names of the outputs, for weights that do not say."""
    output: str
    overwrite: bool = False
    trust: bool = False

    @classmethod
    def of(cls: type[_Settings], config: Config) -> _Settings:
        return settings(
            cls, "", {field.name: config[field.name] for field in fields(cls) if field.name in config}
        )

    def check_outputs(self, outputs: Outputs) -> None:
        if not self.overwrite:
            outputs.refuse_to_replace(OVERWRITE_OR_MOVE)

    def origin(self, config: Config) -> str:
        return self.checkpoint or self.weights or f"the pretrained {config['model'].get('name', 'model')}"


def trained_model(config: Config, checkpoint: Checkpoint, backend: Backend) -> nn.Module:
    """The config's model with the checkpoint's weights, which must fit it whole."""
    preprocessing = Preprocessing(**checkpoint["preprocessing"])
    class_count = len(checkpoint["classes"])
    build = ModelBuilder.of(config["model"], checkpoint.get("architecture"))
    model = build(class_count, preprocessing.channels, preprocessing.shape, True)
    intensity = try_model(model, preprocessing, class_count, backend)
    if not config.get("checkpoint"):  # A run's precision is already settled.
        backend.fit_precision_to(intensity)
    origin = TrainedSettings.of({"output": ""} | config).origin(config)
    load_weights(model, checkpoint["model"], origin, may_renew_head=False)
    return model.eval()


def trained_task(config: Config, checkpoint: Checkpoint, images: int) -> Task:
    classes = checkpoint["classes"]
    task: Task = task_target(config["task"]).instantiate(num_classes=len(classes))
    loss = task.default_loss()
    if "loss" in config:  # Any class weights come with the saved state.
        loss = loss_target(config["loss"]).instantiate(class_counts=dict.fromkeys(classes, 1), image_count=2)
    task.setup(classes, loss, instantiate_metrics(config["task"]), images)
    task.load_state_dict(checkpoint.get("task", {}), strict="loss" in config)
    task.confidence_temperature = checkpoint.get("temperature", 1.0)
    return task


def package_run(run: RunFolder, config: Config) -> None:
    """For MLflow, after it has finished. `config` builds its model and its task."""
    checkpoint = load_checkpoint(path := find_checkpoint(run.path))
    model = trained_model(config | {"checkpoint": str(path)}, checkpoint, CpuGloo(channels_last=False))
    save_models_later(
        run, model, trained_task(config, checkpoint, 0), Preprocessing(**checkpoint["preprocessing"])
    )


def checkpoint_of(config: Config, data: tuple[DataBuilder, Source] | None = None) -> Checkpoint:
    """A run's, or else what one would hold for these weights. `data` is what will be scored, if anything."""
    given = TrainedSettings.of(config)
    if given.checkpoint:
        return load_checkpoint(find_checkpoint(Path(given.checkpoint)))
    torch.set_num_threads(1)  # Ranks are yet to be forked.
    path = given.weights
    build = ModelBuilder.of(config["model"])
    found = load_any_weights(Path(path)) if path else Checkpoint()
    origin = path or "the model"
    wanted = settings(DatasetSettings, "dataset", config["dataset"])
    # The first model tells what the weights are. Only then can the one that fits them be built.
    first = build(None, 3, wanted.shape if build.is_pretrained else _ANY_SHAPE, bool(path))
    state = found.get("model") or first.state_dict()
    count = head_size(first, state, origin)
    known = own_preprocessing(first)
    known = Preprocessing(**found["preprocessing"]) if "preprocessing" in found else known
    model, preprocessing = build.to_fit(
        state, count, _preprocessing(known, wanted, data, path, count, "preprocessing" in found)
    )
    load_weights(model, state, origin, may_renew_head=False)
    names = listed_classes(given.classes) if given.classes else found.get("classes")
    if names and len(names) != count:
        raise UserError(f"classes has {len(names)} names, but the model has {count} outputs.")
    usual = class_namings(first, count) if build.is_pretrained else []
    namings = [names] if names else usual
    if data and path and not names:
        refuse_unknown_order(data[1], count, path)
        namings = [*_by_order(data[1].classes, count), *usual]
    return found | {
        "model": model.state_dict(),
        "classes": _classes(namings, count, data and data[1].classes, bool(names)),
        "preprocessing": preprocessing.as_dict(),
        "config": {"dataset": {}},
        "data_fingerprint": "",
    }


def _preprocessing(
    known: Preprocessing | None,
    wanted: DatasetSettings,
    data: tuple[DataBuilder, Source] | None,
    path: str | None,
    outputs: int,
    is_settled: bool,
) -> Preprocessing:
    is_stated = wanted.shape and wanted.mean and wanted.std
    lack = (
        f"{path} does not say how its images were prepared. For a published model's own way, add "
        "model.pretrained=true. Or set dataset.image_size, dataset.mean and dataset.std."
    )
    if data:
        builder, source = data
        if not (known or is_stated):
            if outputs == IMAGENET_CLASSES and not (
                source.preprocessing or isinstance(source.train, TorchImages)
            ):
                raise UserError(lack)  # It was not trained on this data, so measuring that cannot tell.
            log.warning("%s For now they come from the data.", lack)
        return builder.preprocessing(builder.cut(source), known, is_settled)
    if not (known or is_stated):
        raise UserError(lack)
    channels = wanted.channels or max(len(wanted.mean or ()), len(wanted.std or ()))
    return wanted.applied_to(known or Preprocessing(1, (0,) * channels, (1,) * channels))


def _by_order(classes: list[str], count: int) -> list[list[str]]:
    """Numbers name an outside head's outputs in the data's order, as they do in training."""
    if not all(map(is_number, classes)):
        return []
    if len(classes) == count:
        return [classes]
    is_as_text = classes != sorted(classes, key=int)
    return [sorted(map(str, range(count)))] if is_as_text else []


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
    log.info("The model's outputs are taken to be the data's classes in this order: %s.", some(of_data, 10))
    return of_data
