"""From a training job's config to its objects."""

import inspect
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ddp_suite.callbacks  # noqa: F401  # Before any fork, or each would import matplotlib for itself.
from ddp_suite.backends import Backend
from ddp_suite.checking import annotated_with, checked_value, settings
from ddp_suite.data import Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.cache import Cache
from ddp_suite.data.settings import DatasetSettings, LoaderSettings
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.building.model import ModelBuilder, initial_model, starting_weights
from ddp_suite.jobs.building.targets import Target, find_target
from ddp_suite.models.freezing import keep_running_statistics
from ddp_suite.runs.config import Config, flatten, is_under
from ddp_suite.runs.credentials import revealed
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import log
from ddp_suite.runs.records import Result
from ddp_suite.tasks import Metric
from ddp_suite.tracking.background import BackgroundSender
from ddp_suite.tracking.destination import Destination
from ddp_suite.training.adapt import Adaptation
from ddp_suite.training.components import Components, seed_initial_weights, set_up_task, trainer_settings
from ddp_suite.training.optimizers import OptimizerFactory
from ddp_suite.training.schedules import ScheduleSettings
from ddp_suite.training.seen import Ancestry, training_source

_NEEDS = {
    "scheduler.warmup": "scheduler.warmup_epochs",
    "scheduler.warmup_start_factor": "scheduler.warmup_epochs",
    "dataset.score_seen": "weights",
    "mlflow.log_model": "mlflow.enabled",
    "mlflow.register_as": "mlflow.enabled",
}
"""Each key, and the one that must be on for it to have an effect. `DataBuilder` has those of the data."""
_OF_STEPS = (
    "augment",
    "optimizer",
    "scheduler",
    "trainer.epochs",
    "trainer.max_steps",
    "trainer.time_budget",
    "trainer.step_budget",
    "trainer.progressive_resize",
)


class ConfigBuilder:
    def __init__(self, job: Job, sender: BackgroundSender) -> None:
        """Checks each section against its `_target_`, before any data is read."""
        config = job.config
        _refuse_idle_keys(job)
        self._job = job
        self._sender = sender
        self._adapt = find_target("adapt", config["adapt"])
        self._rate_is_auto = config["optimizer"].get("lr") == "auto"
        section = config["optimizer"] | ({"lr": 1.0} if self._rate_is_auto else {})  # Until there is a model.
        self._optimizer = find_target("optimizer", section, ["params"], OptimizerFactory)
        if self._rate_is_auto and "betas" not in inspect.signature(self._optimizer.function).parameters:
            raise UserError("optimizer.lr=auto is for Adam and its kin. Give this optimizer a number.")
        self._scheduler = find_target("scheduler", config["scheduler"], ["optimizer"], ScheduleSettings)
        self._sync = find_target("sync", config["sync"])
        self._augment = find_target("augment", config["augment"])
        self.data = data_builder(job)
        self._model = ModelBuilder.of(config["model"])
        self._task = task_target(config["task"])
        self._loss = loss_target(config["loss"])
        self._callbacks = {
            name: find_target(f"callbacks.{name}", section, ["destination", "sender"])
            for name, section in config["callbacks"].items()
            if section is not None
        }

    @cached_property
    def backend(self) -> Backend:
        return instantiate_backend(self._job.config["backend"])

    def build(self, ranks: int, source: Source | None) -> Components:
        """Top to bottom. What needs no data comes first, so that a slip in it costs no time."""
        job = self._job
        config = job.config
        seed = checked_value("seed", config["seed"], int)
        trainer = trainer_settings(job)
        sync = self._sync.instantiate()
        sync.configure(self.backend)
        sync.micro_batches_per_step(trainer.global_batch_size(ranks), trainer.largest_pass, ranks)
        adapt = self._adapt.instantiate()
        _check_keys_of_probe(job, adapt)
        augment = self._augment.instantiate()
        metrics = instantiate_metrics(config["task"])
        optimizer = settings(
            OptimizerFactory, "optimizer", config["optimizer"], make=self._optimizer.partial()
        )
        schedule = settings(ScheduleSettings, "scheduler", config["scheduler"], make=self._make_scheduler)
        destination = settings(Destination, "mlflow", config["mlflow"])
        callbacks = {
            name: own.instantiate(destination, self._sender) for name, own in self._callbacks.items()
        }

        start = starting_weights(job)
        source = source or training_source(job, self.data, start)
        seed_initial_weights(seed)
        model, preprocessing = initial_model(job, self._model, self.data, source, start)
        adapt.prepare(model)
        is_trained = self._model.is_pretrained or bool(config["weights"])
        if adapt.keep_statistics and is_trained:
            keep_running_statistics(model)
        auto_lr = None
        if self._rate_is_auto:  # A resumed run's weights are no longer those that set it.
            auto_lr = job.earlier["auto_lr"] if job.has_checkpoint else adapt.adam_rate(model, is_trained)
            optimizer = replace(optimizer, make=partial(optimizer.make, lr=auto_lr))
        data = self.data.prepare(source, preprocessing, reads_once=not adapt.takes_steps)
        task = self._task.instantiate(num_classes=len(data.classes))
        loss = self._loss.instantiate(class_counts=data.class_counts(), image_count=len(source.train))
        set_up_task(task, loss, metrics, data)

        components = Components(
            model,
            data,
            augment,
            task,
            optimizer,
            schedule,
            sync,
            callbacks,
            trainer,
            seed,
            Ancestry.of(start),
            adapt,
            auto_lr,
        )
        components.check(job, self.backend, ranks)
        return components

    def _make_scheduler(self, optimizer: object) -> Any:
        """A rank makes its optimizer once the model is on its device."""
        return self._scheduler.instantiate(optimizer=optimizer)


def _refuse_idle_keys(job: Job) -> None:
    values = flatten(job.config)
    for key, switch in _NEEDS.items():
        if key in job.typed and values.get(key) and not values.get(switch):
            raise UserError(
                f"{key} has no effect with {switch}={values.get(switch)}. Set that, or leave it out."
            )


def _check_keys_of_probe(job: Job, adapt: Adaptation) -> None:
    if adapt.penalty and not adapt.probes and "adapt.penalty" in job.typed:
        raise UserError(
            "adapt.penalty has no effect, since there is no probe. Add adapt=probe, or leave it out."
        )
    if not adapt.takes_steps and (unused := sorted(key for key in job.typed if is_under(key, _OF_STEPS))):
        log.warning("A probe takes no steps, so it has no use for %s.", some(unused))


def instantiate_backend(section: Config) -> Backend:
    backend: Backend = find_target("backend", section).instantiate()
    return backend


def data_builder(job: Job) -> DataBuilder:
    section = job.config["dataset"]
    if section.get("root") is None:
        raise UserError("dataset.root needs a value: add dataset.root=FOLDER to the command.")
    wanted = settings(DatasetSettings, "dataset", section)
    target = find_target("dataset", section, ["root"], DatasetSettings)
    if "dataset.root" in job.typed and "root" not in inspect.signature(target.function).parameters:
        raise UserError(
            f"dataset.root has no effect, since {section['_target_']} does not read it. "
            "For your own images, add dataset=folder."
        )
    # Without those that are unset, so that a new key does not rename every cache.
    arguments = {key: value for key, value in target.arguments.items() if _is_set(value)}
    name = f"{section['_target_']} {wanted.root} {arguments}{section.get('_args_', '')}"
    multilabel = getattr(task_target(job.config["task"]).function, "is_multilabel", False)

    def read(cache: Cache) -> object:
        root = Path(revealed(wanted.root, "dataset.root"))
        if annotated_with(target.function, Cache):  # Then it settles its samples itself, as ours do.
            return target.instantiate(cache, root=root, multilabel=multilabel)
        return target.instantiate(root=root)

    loader = settings(LoaderSettings, "loader", job.config["loader"])
    return DataBuilder(read, name, wanted, loader, job.started, multilabel)


def inputs_of(job: Job) -> Result:
    job = replace(job, typed=frozenset())
    start = starting_weights(job)
    data = data_builder(job)
    source = data.identify(training_source(job, data, start))
    return {
        "data_fingerprint": source.fingerprint(),
        "content_fingerprint": source.content_fingerprint(),
        "start_weights_hash": Ancestry.of(start).weights_hash,
    }


def _is_set(value: object) -> bool:
    return any(map(_is_set, value.values())) if isinstance(value, dict) else value is not None


@dataclass(frozen=True)
class _TaskSettings:
    metrics: dict[str, Any] = field(default_factory=dict)


def task_target(section: Config) -> Target:
    return find_target("task", section, ["num_classes"], _TaskSettings)


def loss_target(section: Config) -> Target:
    return find_target("loss", section, ["class_counts", "image_count"], scores=True)


def instantiate_metrics(task: Config) -> dict[str, Metric]:
    metrics = {}
    for name, section in settings(_TaskSettings, "task", task).metrics.items():
        if section is not None:
            where = f"task.metrics.{name}"
            function = find_target(where, section, shared=Metric, scores=True).instantiate()
            metrics[name] = settings(Metric, where, section, function=function)
    return metrics
