"""Putting a training job together, for the command and for `fit` alike."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.checking import checked_value, settings
from ddp_suite.data import Augment, Preprocessing, Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.randomness import Purpose, generator_seed
from ddp_suite.errors import UserError
from ddp_suite.models.weights import are_for_colour, load_weights, own_preprocessing
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import log
from ddp_suite.tasks import Metric, Task
from ddp_suite.tasks.task import Loss
from ddp_suite.training.callback import Callback
from ddp_suite.training.checkpoint import Checkpoint, find_checkpoint, load_any_weights
from ddp_suite.training.components import Components
from ddp_suite.training.optimizers import OptimizerFactory
from ddp_suite.training.schedules import ScheduleSettings
from ddp_suite.training.settings import TrainerSettings
from ddp_suite.training.sync import GradientSync


@dataclass(frozen=True)
class Parts:
    """What a config or a script gives. A part that depends on the data is a function that builds it."""

    backend: Callable[[], Backend]
    sync: GradientSync
    augment: Augment
    data: DataBuilder
    model: Callable[[int, int, tuple[int, int] | None, bool], nn.Module]
    """From the classes, channels, height and width, and whether weights will be loaded into it."""
    is_pretrained: bool
    """Such a model is built first, since it may bring its own preprocessing."""
    task: Callable[..., Task]
    loss: Callable[..., Loss]
    metrics: dict[str, Metric]
    optimizer: OptimizerFactory
    schedule: ScheduleSettings
    callbacks: dict[str, Callback]
    can_skip_download: bool = False
    """Whether a pretrained model can bring its preprocessing without its weights."""


def assemble(
    job: Job, parts: Parts, backend: Backend, ranks: int, source: Source | None = None
) -> Components:
    """`source` is the data, if another process has read and cut it already."""
    seed, trainer = checked_value("seed", job.config["seed"], int), _trainer_settings(job)
    parts.sync.micro_batches_per_step(trainer.global_batch_size(ranks), trainer.micro_batch_size, ranks)
    source = source or parts.data.training_source(job.typed)
    Runtime().seed(generator_seed(seed, Purpose.WEIGHTS))
    model, preprocessing = _model(job, parts, source)
    data = parts.data.prepare(source, preprocessing)
    task = parts.task(num_classes=len(data.classes))
    if not isinstance(task, Task):
        raise UserError(f"task must be a subclass of ddp_suite.tasks.Task, not {type(task).__name__}.")
    largest = max((len(images) for name, images in data.splits.items() if name != "train"), default=0)
    loss = parts.loss(class_counts=data.class_counts(), image_count=len(source.train))
    task.setup(data.classes, loss, parts.metrics, largest)
    components = Components(
        model,
        data,
        parts.augment,
        task,
        parts.optimizer,
        parts.schedule,
        parts.sync,
        parts.callbacks,
        trainer,
        seed,
    )
    components.check(backend, ranks, is_new=not job.has_checkpoint)
    if job.has_checkpoint and (used := job.earlier["backend"]):
        backend.auto_is_fp32 = used["precision"] == "fp32"
    return components


def _trainer_settings(job: Job) -> TrainerSettings:
    """A resumed run keeps its global batch, whatever the rank count is now. Given weights are scored."""
    section = dict(job.config["trainer"])
    if job.has_checkpoint:
        section |= {"batch_size": job.earlier["batch_size"], "batch_size_per_rank": None}
    return settings(
        TrainerSettings, "trainer", section | ({"eval_at_start": True} if job.config["weights"] else {})
    )


def _model(job: Job, parts: Parts, source: Source) -> tuple[nn.Module, Preprocessing]:
    starts_from_file = job.config["weights"] and not job.has_checkpoint
    path = find_checkpoint(Path(job.config["weights"])) if starts_from_file else None
    weights = load_any_weights(path) if path else Checkpoint()
    stored = job.earlier["preprocessing"] if job.has_checkpoint else weights.get("preprocessing")
    data, count = parts.data, len(source.classes)
    if parts.is_pretrained and not stored:
        model = parts.model(count, 3, data.settings.shape, bool(path) and parts.can_skip_download)
        preprocessing = data.preprocessing(source, own_preprocessing(model))
    else:
        preprocessing = data.preprocessing(
            source, Preprocessing(**stored) if stored else None, job.has_checkpoint
        )
        model = parts.model(count, preprocessing.channels, preprocessing.shape, True)
        is_free = not (stored or data.settings.channels or preprocessing.from_dataset == "float")
        if path and is_free and preprocessing.channels == 1 and are_for_colour(weights["model"], model):
            preprocessing = preprocessing.for_colour()
            model = parts.model(count, 3, preprocessing.shape, True)
    if path and not (stored or own_preprocessing(model) or data.settings.mean or preprocessing.from_dataset):
        log.warning(
            "%s does not say how its images were prepared, so size and normalisation come from the data. "
            "For a published model's own, add model.pretrained=true. Or set dataset.mean and the like.",
            path.name,
        )
    if path:
        classes = (weights["classes"], source.classes) if "classes" in weights else None
        load_weights(model, weights["model"], str(path), classes)
    return model, preprocessing
