"""From a training job's config to its objects. Every setting is checked before any data is read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ddp_suite.backends import Backend, Runtime
from ddp_suite.backends.catalogue import require_working
from ddp_suite.data.dataset import Dataset
from ddp_suite.data.images import Source
from ddp_suite.data.randomness import Purpose, generator_seed
from ddp_suite.errors import UserError
from ddp_suite.jobs.build_data import DataBuilder
from ddp_suite.jobs.build_model import build_model, model_target, try_model, without_pretraining
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.targets import Target, checked_value, find_target, settings
from ddp_suite.models.weights import load_weights
from ddp_suite.runs.config import Config
from ddp_suite.tracking.destination import Destination
from ddp_suite.training.callback import Callback
from ddp_suite.training.checkpoint import find_checkpoint, load_any_weights, stored_preprocessing
from ddp_suite.training.optimizers import OptimizerRecipe
from ddp_suite.training.recipe import Recipe
from ddp_suite.training.schedules import Schedule, ScheduleRecipe
from ddp_suite.training.settings import TrainerSettings


def build_backend(config: Config) -> Backend:
    backend: Backend = find_target("backend", config["backend"])()
    if "sync" in config:
        find_target("sync", config["sync"])().configure(backend)
    require_working(backend)
    return backend


def build_recipe(job: Job, ranks: int) -> Recipe:
    config, seed = job.config, checked_value("seed", job.config["seed"], int)
    trainer = _trainer_settings(job)
    sync, augment = find_target("sync", config["sync"])(), find_target("augment", config["augment"])()
    sync.shards_per_step(trainer.global_batch_size(ranks), trainer.micro_batch_size, ranks)
    loss = find_target("loss", config["loss"], offered=["class_counts"])
    optimizer, schedule, callbacks = _optimizer(config), _schedule(config), _callbacks(config)
    data, architecture = DataBuilder(config, job.started), model_target(config["model"])

    source = data.cut(data.read())
    Runtime().seed(generator_seed(seed, Purpose.WEIGHTS))
    model, dataset = _model_and_dataset(job, architecture, data, source)
    criterion = loss(class_counts=dataset.class_counts())
    recipe = Recipe(model, dataset, augment, criterion, optimizer, schedule, sync, callbacks, trainer, seed)
    _check_fit(recipe, job, ranks)
    return recipe


def _trainer_settings(job: Job) -> TrainerSettings:
    trainer = settings(TrainerSettings, "trainer", job.config["trainer"])
    if job.has_checkpoint:  # The global batch stays, whatever the rank count is now.
        trainer = replace(trainer, batch_size=job.earlier["batch_size"], batch_size_per_rank=None)
    return replace(trainer, eval_at_start=True) if job.config["weights"] else trainer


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
    callbacks = {
        name: find_target(f"callbacks.{name}", section, offered=["destination"])(destination=destination)
        for name, section in sections.items()
    }
    for name, callback in callbacks.items():
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks.{name} must be a subclass of ddp_suite.callbacks.Callback.")
    return callbacks


def _model_and_dataset(
    job: Job, target: Target, data: DataBuilder, source: Source
) -> tuple[nn.Module, Dataset]:
    if len(source.classes) < 2 or len(source.train) < 2:
        found = f"{len(source.train)} images of {len(source.classes)} classes"
        raise UserError(
            f"Training needs at least 2 images and 2 classes. {data.settings.root} gives {found}."
        )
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
    try_model(model, preprocessing, len(source.classes))
    return model, data.dataset(source, preprocessing)


def _check_fit(recipe: Recipe, job: Job, ranks: int) -> None:
    """What can only be known with the data and the model at hand."""
    dataset, trainer, order = recipe.dataset, recipe.settings, recipe.order(ranks)
    if job.has_checkpoint and dataset.fingerprint != job.earlier["data_fingerprint"]:
        counts = {name: len(images) for name, images in dataset.splits.items()}
        raise UserError(
            f"Cannot resume: the data in {job.config['dataset']['root']} is not what this run "
            "was trained on. "
            f"Its images, labels or classes differ (then {job.earlier['image_counts']}, now {counts}). "
            "Restore it, or start a new run from weights=RUN_DIR."
        )
    if trainer.eval_split == "test" and "test" not in dataset.splits:
        raise UserError("trainer.eval_split=test, but the data has no test split.")
    optimizer = recipe.optimizer.build(recipe.model, order.batch_size, fused=False)
    schedule = Schedule(recipe.schedule, optimizer, trainer.epochs, order.steps_per_epoch)
    if schedule.follows_validation and "val" not in dataset.splits:
        raise UserError("ReduceLROnPlateau needs a val split. Set dataset.val_fraction.")
    for callback in recipe.callbacks.values():
        callback.check(dataset)
