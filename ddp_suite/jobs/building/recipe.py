"""From a training job's config to its objects. Every setting is checked before any data is read."""

from pathlib import Path
from typing import Any

from torch import nn

from ddp_suite.backends import Backend
from ddp_suite.backends.catalogue import require_working
from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.dataset import Dataset
from ddp_suite.data.images import Source
from ddp_suite.data.randomness import Purpose, generator_seed
from ddp_suite.jobs.building.checking import Target, checked_value, settings
from ddp_suite.jobs.building.data import data_builder
from ddp_suite.jobs.building.model import build_model, model_target, without_pretraining
from ddp_suite.jobs.building.targets import find_target
from ddp_suite.jobs.job import Job
from ddp_suite.models.weights import load_weights
from ddp_suite.runs.config import Config
from ddp_suite.tracking.destination import Destination
from ddp_suite.training.callback import Callback
from ddp_suite.training.checkpoint import find_checkpoint, load_any_weights, stored_preprocessing
from ddp_suite.training.optimizers import OptimizerRecipe
from ddp_suite.training.recipe import Recipe
from ddp_suite.training.schedules import ScheduleRecipe
from ddp_suite.training.settings import TrainerSettings


def build_backend(config: Config) -> Backend:
    backend: Backend = find_target("backend", config["backend"])()
    if "sync" in config:
        find_target("sync", config["sync"])().configure(backend)
    require_working(backend)
    return backend


def build_recipe(job: Job, ranks: int, source: Source | None = None) -> Recipe:
    """`source` is the data, if another process has read and cut it already."""
    config, seed = job.config, checked_value("seed", job.config["seed"], int)
    trainer = settings(TrainerSettings, "trainer", job.trainer_section())
    sync, augment = find_target("sync", config["sync"])(), find_target("augment", config["augment"])()
    sync.shards_per_step(trainer.global_batch_size(ranks), trainer.micro_batch_size, ranks)
    loss = find_target("loss", config["loss"], offered=["class_counts"])
    optimizer, schedule, callbacks = _optimizer(config), _schedule(config), _callbacks(config)
    data, architecture = data_builder(config, job.started), model_target(config["model"])

    source = source or data.training_source()
    Runtime().seed(generator_seed(seed, Purpose.WEIGHTS))
    model, dataset = _model_and_dataset(job, architecture, data, source)
    criterion = loss(class_counts=dataset.class_counts())
    recipe = Recipe(model, dataset, augment, criterion, optimizer, schedule, sync, callbacks, trainer, seed)
    recipe.check(ranks)
    return recipe


def _optimizer(config: Config) -> OptimizerRecipe:
    target = find_target("optimizer", config["optimizer"], offered=["params"], shared=OptimizerRecipe)
    return settings(
        OptimizerRecipe, "optimizer", config["optimizer"], target=target.function, arguments=target.arguments
    )


def _schedule(config: Config) -> ScheduleRecipe:
    target = find_target("scheduler", config["scheduler"], offered=["optimizer"], shared=ScheduleRecipe)
    return settings(
        ScheduleRecipe, "scheduler", config["scheduler"], make=lambda optimizer: target(optimizer=optimizer)
    )


def _callbacks(config: Config) -> dict[str, Callback]:
    destination = settings(Destination, "mlflow", config["mlflow"])
    sections = {name: section for name, section in config["callbacks"].items() if section is not None}
    return {
        name: find_target(f"callbacks.{name}", section, offered=["destination"])(destination=destination)
        for name, section in sections.items()
    }


def _model_and_dataset(
    job: Job, target: Target, data: DataBuilder, source: Source
) -> tuple[nn.Module, Dataset]:
    path = (
        None
        if job.has_checkpoint or not job.config["weights"]
        else find_checkpoint(Path(job.config["weights"]))
    )
    weights: dict[str, Any] = job.earlier if job.has_checkpoint else load_any_weights(path) if path else {}
    known = stored_preprocessing(weights) if "preprocessing" in weights else None
    if target.arguments.get("pretrained") and not known:
        model = build_model(target, len(source.classes), 3, data.settings.image_size)
        preprocessing = data.preprocessing(source, getattr(model, "preprocessing", None))
    else:
        preprocessing = data.preprocessing(source, known)
        model = build_model(
            without_pretraining(target), len(source.classes), preprocessing.channels, preprocessing.size
        )
    if path:
        classes = (weights["classes"], source.classes) if "classes" in weights else None
        load_weights(model, weights["model"], str(path), classes)
    return model, data.dataset(source, preprocessing)
