"""From a config's sections to objects. Every setting is checked before any data is read."""

import inspect
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from ddp_suite.backends import Backend, auto
from ddp_suite.callbacks import Callback, MLflow
from ddp_suite.checking import checked_arguments, settings
from ddp_suite.data import arrays, folder, parquet, webdataset
from ddp_suite.data.builder import DataBuilder, DatasetSettings, LoaderSettings
from ddp_suite.data.cache import Cache
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.idle_keys import refuse_idle_keys
from ddp_suite.jobs.building.targets import Target, find_target
from ddp_suite.models import timm
from ddp_suite.runs.config import Config
from ddp_suite.runs.credentials import revealed
from ddp_suite.runs.job import Job
from ddp_suite.tasks import Metric
from ddp_suite.tracking.background import BackgroundSender
from ddp_suite.tracking.destination import Destination
from ddp_suite.training.assembly import Parts
from ddp_suite.training.optimizers import OptimizerFactory
from ddp_suite.training.schedules import ScheduleSettings

_OFFERED_TO_A_MODEL = ("num_classes", "in_channels", "image_size", "image_shape", "has_weights")
_PASS_NUM_CLASSES_ON = ("torchvision.", "timm.")
_FOLDER_KEYS: Config = {
    "columns": dict.fromkeys(("file", "label", "split", "group")),
    **dict.fromkeys(("encoding", "classes", "class_depth")),
}


def instantiate_parts(job: Job, sender: BackgroundSender) -> Parts:
    config = job.config
    refuse_idle_keys(job)
    optimizer = find_target("optimizer", config["optimizer"], offered=["params"], shared=OptimizerFactory)
    scheduler = find_target("scheduler", config["scheduler"], offered=["optimizer"], shared=ScheduleSettings)
    destination = settings(Destination, "mlflow", config["mlflow"])
    return Parts(
        backend=lambda: instantiate_backend(config["backend"]),
        sync=find_target("sync", config["sync"])(),
        augment=find_target("augment", config["augment"])(),
        data=data_builder(job),
        model=(model := ModelBuilder.of(config["model"])),
        can_skip_download="has_weights" in inspect.signature(model.target.function).parameters,
        is_pretrained=bool(config["model"].get("pretrained")),
        task=task_target(config["task"]),
        loss=find_target("loss", config["loss"], offered=["class_counts", "image_count"], scores=True),
        metrics=instantiate_metrics(config["task"]),
        optimizer=settings(OptimizerFactory, "optimizer", config["optimizer"], make=optimizer.partial()),
        schedule=settings(
            ScheduleSettings, "scheduler", config["scheduler"], make=lambda o: scheduler(optimizer=o)
        ),
        callbacks={
            name: _callback(
                find_target(f"callbacks.{name}", section, ["destination", "sender"]), destination, sender
            )
            for name, section in config["callbacks"].items()
            if section is not None
        },
    )


def instantiate_backend(section: Config) -> Backend:
    target = find_target("backend", section)
    if target.function is auto:  # It hands its settings to whichever backend it picks.
        target = replace(target, arguments=checked_arguments("backend", Backend, target.arguments))
    backend: Backend = target()
    return backend


def data_builder(job: Job) -> DataBuilder:
    section = job.config["dataset"]
    if section.get("root") is None:
        raise UserError("dataset.root needs a value: add dataset.root=FOLDER to the command.")
    if "labels" in section:  # The option `folder` with another `_target_` is not handed keys that are unset.
        section = {k: v for k, v in section.items() if k not in _FOLDER_KEYS or v != _FOLDER_KEYS[k]}
    wanted = settings(DatasetSettings, "dataset", section)
    target = find_target("dataset", section, shared=DatasetSettings, offered=["root"])
    if "dataset.root" in job.typed and "root" not in inspect.signature(target.function).parameters:
        raise UserError(
            f"dataset.root has no effect, since {section['_target_']} does not read it. "
            "For your own images, add dataset=folder."
        )
    name = f"{section['_target_']} {wanted.root} {target.arguments}{section.get('_args_', '')}"

    multilabel = getattr(task_target(job.config["task"]).function, "is_multilabel", False)

    def read(cache: Cache) -> object:
        is_ours = target.function in (folder, webdataset, parquet, arrays)  # A user's `cache` means another.
        return target(
            root=Path(revealed(wanted.root, "dataset.root")),
            **({"cache": cache, "multilabel": multilabel} if is_ours else {}),
        )

    return DataBuilder(
        read, name, wanted, settings(LoaderSettings, "loader", job.config["loader"]), job.started, multilabel
    )


@dataclass(frozen=True)
class ModelBuilder:
    target: Target

    @classmethod
    def of(cls, section: Config) -> "ModelBuilder":
        return cls(find_target("model", section, offered=_OFFERED_TO_A_MODEL))

    def __call__(
        self, class_count: int | None, channels: int, shape: tuple[int, int] | None, has_weights: bool
    ) -> nn.Module:
        """With `has_weights` they come from a file, so nothing is downloaded.

        With no `class_count`, a pretrained model keeps its own head.
        """
        arguments = dict(self.target.arguments)
        if class_count is None and self.target.function is not timm:  # timm takes None for its own.
            class_count = arguments.get("num_classes", 1000)
        if arguments.get("num_classes", class_count) != class_count:
            raise UserError(f"model.num_classes must be {class_count}, or left out: it comes from the data.")
        parameters = inspect.signature(self.target.function).parameters
        if has_weights and arguments.get("pretrained") and "has_weights" not in parameters:
            arguments["pretrained"] = False
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if takes_any and self.target.function.__module__.startswith(_PASS_NUM_CLASSES_ON):
            arguments["num_classes"] = class_count
        target = replace(self.target, arguments=arguments)
        size = min(shape) if shape else None
        model = target(
            num_classes=class_count,
            in_channels=channels,
            image_size=size,
            image_shape=shape,
            has_weights=has_weights,
        )
        if not isinstance(model, nn.Module):
            raise UserError(f"model._target_ must return a torch.nn.Module, not {type(model).__name__}.")
        return model


@dataclass(frozen=True)
class _TaskSettings:
    metrics: dict[str, Any] = field(default_factory=dict)


def task_target(section: Config) -> Target:
    return find_target("task", section, offered=["num_classes"], shared=_TaskSettings)


def instantiate_metrics(task: Config) -> dict[str, Metric]:
    metrics = {}
    for name, section in settings(_TaskSettings, "task", task).metrics.items():
        if section is not None:
            target = find_target(where := f"task.metrics.{name}", section, shared=Metric, scores=True)
            metrics[name] = settings(Metric, where, section, function=target())
    return metrics


def _callback(target: Target, destination: Destination, sender: BackgroundSender) -> Callback:
    is_mlflow = inspect.isclass(target.function) and issubclass(target.function, MLflow)
    callback: Callback = target(destination=destination, sender=sender) if is_mlflow else target()
    return callback
