"""Everything that a run is made of, built and checked but not yet on a device."""

import copy
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ddp_suite.backends import Backend
from ddp_suite.backends.recomputing import checkpoint_blocks
from ddp_suite.backends.runtime import Runtime
from ddp_suite.backends.sync_batchnorm import synchronised_classes
from ddp_suite.checking import settings
from ddp_suite.data.augment import Augment, scaled
from ddp_suite.data.labels import strata
from ddp_suite.data.loader import Batch, Loader
from ddp_suite.data.order import MicroBatch, Order
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.randomness import Indices, Purpose, generator_seed
from ddp_suite.data.to_device import to_device
from ddp_suite.errors import UserError, some
from ddp_suite.launch.world import World
from ddp_suite.models.export import example_input
from ddp_suite.models.heads import NoLinearHead, trial_features
from ddp_suite.models.huggingface import origin_of
from ddp_suite.models.trial import in_working_layout, try_model
from ddp_suite.runs.job import Job
from ddp_suite.tasks import Classification, Metric, MultiLabel, Task
from ddp_suite.tasks.task import Loss
from ddp_suite.training.adapt import Adaptation, Full
from ddp_suite.training.callback import Callback, Monitoring, check_hooks
from ddp_suite.training.checkpoint import Checkpoint
from ddp_suite.training.optimizers import OptimizerFactory, task_parameters
from ddp_suite.training.schedules import Schedule, ScheduleSettings
from ddp_suite.training.seen import Ancestry, listed_in
from ddp_suite.training.settings import TrainerSettings
from ddp_suite.training.sync import GradientSync

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Components:
    model: nn.Module
    data: PreparedData
    augment: Augment
    task: Task
    optimizer: OptimizerFactory
    schedule: ScheduleSettings
    sync: GradientSync
    callbacks: dict[str, Callback]
    settings: TrainerSettings
    seed: int
    ancestry: Ancestry = field(default_factory=lambda: Ancestry.of(Checkpoint()))
    adapt: Adaptation = field(default_factory=Full)
    auto_lr: float | None = None
    """The rate that `optimizer.lr=auto` stands for."""

    @cached_property
    def seen(self) -> Tensor:
        """All that the weights will have been trained on, as a checkpoint holds it."""
        return torch.from_numpy(
            np.union1d(self.ancestry.seen, self.data.source.train.identities).view(np.int64)
        )

    @property
    def parameter_count(self) -> int:
        """Of the model that is saved."""
        return sum(own.numel() for name, own in self.model.named_parameters() if not self.adapt.adds(name))

    @property
    def architecture(self) -> str | None:
        origin = origin_of(self.model)
        return origin.architecture if origin else None

    def plain_model(self) -> nn.Module:
        """A copy, for the weights that are scored and saved."""
        return self.adapt.plain(copy.deepcopy(self.model))

    @property
    def higher_is_better(self) -> dict[str, bool]:
        """For each metric of a split that is scored."""
        own = {name: metric.direction(name) for name, metric in self.task.metrics.items()}
        return self.task.higher_is_better() | own

    @property
    def monitors(self) -> dict[str, bool]:
        """What may judge an epoch, and whether higher is better. The test set is never among them."""
        scored = self.higher_is_better
        in_training = {f"train_{name}": scored.get(name, False) for name in self.task.training_metrics}
        return {f"val_{name}": higher for name, higher in scored.items()} | in_training

    @property
    def monitors_auc(self) -> bool:
        callbacks = [each.monitor for each in self.callbacks.values() if isinstance(each, Monitoring)]
        return "val_auc" in (*callbacks, self.schedule.monitor)

    @cached_property
    def metric_names(self) -> set[str]:
        """Those under which a run's own figures may stand in MLflow."""
        of_test = {f"test_{name}" for name in self.higher_is_better}
        of_steps = {*self.task.training_metrics, "lr", "grad_norm", "images_per_second", "epoch"}
        return {
            *self.monitors,
            *of_test,
            *(f"best_{name}" for name in self.monitors),
            *(f"epoch_{name}" for name in of_test),
            *(f"step_{name}" for name in of_steps),
            *("lr", "epoch", "images_per_second", "peak_memory_mib"),
        }

    @property
    def best_picker(self) -> Monitoring | None:
        monitoring = (each for each in self.callbacks.values() if isinstance(each, Monitoring))
        return next((each for each in monitoring if each.picks_best), None)

    def order(self, ranks: int) -> Order:
        batch_size = self.settings.global_batch_size(ranks)
        return Order(len(self.data.splits["train"]), batch_size, self.seed, self._strata)

    @cached_property
    def _strata(self) -> Indices | None:
        return strata(self.data.splits["train"].labels) if self.settings.sampling == "balanced" else None

    def micro_batches_per_step(self, ranks: int) -> int:
        batch_size = self.order(ranks).batch_size
        return self.sync.micro_batches_per_step(batch_size, self.settings.largest_pass, ranks)

    def micro_batch_size(self, ranks: int) -> int:
        return -(-self.order(ranks).batch_size // self.micro_batches_per_step(ranks))

    def micro_batches(self, world: World, start: int, stop: int) -> Iterator[MicroBatch]:
        """This rank's, for those steps. They are at the images' whole size."""
        per_step = self.micro_batches_per_step(world.size)
        return self.order(world.size).micro_batches(start, stop, per_step, world.rank, world.size)

    def scaled_micro_batches(self, world: World, start: int, stop: int) -> Iterator[MicroBatch]:
        """The same, as the run trains on them."""
        scales = self.settings.scales
        steps = self.settings.planned_steps(self.order(world.size).steps_per_epoch)
        for each in self.micro_batches(world, start, stop):
            yield replace(each, scale=scales[each.step * len(scales) // steps])

    def full_micro_batches(self, world: World, scale: float = 1) -> Iterator[MicroBatch]:
        """Without end, and without an epoch's last step if it has another size."""
        size = next(self.micro_batches(world, 0, 1)).step_size
        endless = self.micro_batches(world, 0, sys.maxsize)
        return (replace(each, scale=scale) for each in endless if each.step_size == size)

    def training_loader(self, runtime: Runtime) -> Loader:
        return self.data.loader("train", runtime.device, runtime.cores, self.augment, self.seed)

    def example_batch(self, runtime: Runtime, count: int = 2) -> Batch:
        images = runtime.in_layout(to_device(example_input(self.data.preprocessing, count), runtime.device))
        return Batch(images, to_device(self.data.splits["train"].labels[:count].copy(), runtime.device))

    def build_schedule(self, optimizer: Optimizer, ranks: int) -> Schedule:
        length = self.settings.epochs, self.order(ranks).steps_per_epoch, self.settings.step_budget
        schedule = Schedule(self.schedule, optimizer, *length)
        if schedule.plateau:
            usual = f"val_{self.task.main_metric}" if schedule.plateau.mode == "max" else "val_loss"
            monitor = self.schedule.monitor or usual
            self.check_monitor("scheduler.monitor", monitor)
            schedule.follow(monitor, self.monitors[monitor])
        elif self.schedule.monitor:
            raise UserError("Only ReduceLROnPlateau follows scheduler.monitor. Add scheduler=plateau.")
        return schedule

    def check_monitor(self, key: str, monitor: str, needs_a_value: bool = True) -> None:
        if monitor not in self.monitors:
            raise UserError(
                f"{key}={monitor!r} is not valid. Measured here: {some(map(repr, self.monitors), 25)}."
            )
        if needs_a_value and monitor.startswith("val_") and "val" not in self.data.splits:
            raise UserError(f"{key}={monitor} needs a val split. Set dataset.val_fraction.")

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """To resume from it. Under weight averaging, the ones that train are not its `model`."""
        self.model.load_state_dict(checkpoint["training"].get("model", checkpoint["model"]))
        load_task(self.task, checkpoint)
        self.ancestry.seen = listed_in(checkpoint)

    def check(self, job: Job, backend: Backend, ranks: int) -> None:
        """What needs the data and the model at hand. It also settles the layout and the precision."""
        self.micro_batches_per_step(ranks)
        self.augment.check(self.data.preprocessing)
        # A stored run of a model that gives probabilities must still resume.
        own_logits = self.task.logits if self.task.needs_logits and not job.has_checkpoint else None
        intensity = try_model(
            self.model, self.data.preprocessing, len(self.data.classes), backend, own_logits
        )
        if self.adapt.takes_steps and self.settings.progressive_resize:
            self._check_scales(backend)
        if self.adapt.probes and not job.has_checkpoint:
            self._check_probe()
        backend.fit_precision_to(intensity)
        if job.has_checkpoint and job.earlier["backend"]:
            backend.auto_is_fp32 = job.earlier["backend"]["precision"] == "fp32"
        if backend.sync_batchnorm and ranks > 1:
            synchronised_classes(self.model)
        if backend.checkpoint_activations and not checkpoint_blocks(copy.deepcopy(self.model)):
            raise UserError(
                "backend.checkpoint_activations finds no blocks in this model. "
                "Put them in a Sequential or a ModuleList, or turn it off."
            )
        if any(True for _ in self.task.parameters()):
            in_working_layout(backend, self._freeze_what_gets_no_gradient)
        if self.settings.eval_split == "test" and "test" not in self.data.splits:
            raise UserError("trainer.eval_split=test, but the data has no test split.")
        optimizer = self.optimizer.build(self.model, self.task, self.order(ranks).batch_size, fused=False)
        self.build_schedule(optimizer, ranks)
        for name, callback in self.callbacks.items():
            check_hooks(f"callbacks.{name}", callback)
            if isinstance(callback, Monitoring):
                self.check_monitor(f"callbacks.{name}.monitor", callback.monitor, not callback.picks_best)

    def _check_scales(self, backend: Backend) -> None:
        runtime = Runtime(channels_last=backend.channels_last)
        model, task = copy.deepcopy((self.model, self.task))
        runtime.place(model).train()
        batch = self.example_batch(runtime)
        for scale in sorted(set(self.settings.scales)):
            images = runtime.in_layout(scaled(batch.images, scale))
            try:
                with torch.no_grad():
                    task.cpu().training_step(model, Batch(images, batch.targets))
            except (RuntimeError, AssertionError, ValueError) as error:
                raise UserError(
                    f"The model cannot take images of {'x'.join(map(str, images.shape[2:]))}, which the "
                    f"{scale:g} in trainer.progressive_resize gives: {error}\n"
                    "Raise that entry, or set trainer.progressive_resize=null for a model of one size."
                ) from error

    def _check_probe(self) -> None:
        """Fine-tuning does without one that cannot be."""
        try:
            if not isinstance(self.task, Classification | MultiLabel):
                raise NoLinearHead("the task is neither a Classification nor a MultiLabel")
            trial_features(self.plain_model(), example_input(self.data.preprocessing), len(self.data.classes))
        except NoLinearHead as error:
            if not self.adapt.takes_steps:
                raise UserError(f"adapt=probe cannot work, since {error}. Use adapt=full.") from None
            log.info("No probe comes first, since %s.", error)
            self.adapt.probe_first = False

    def _freeze_what_gets_no_gradient(self, runtime: Runtime) -> None:
        """Weight decay would wear down a teacher that runs under `no_grad`, and DDP would wait for it."""
        model, task = copy.deepcopy((self.model, self.task))
        loss = task.cpu().training_step(runtime.place(model).train(), self.example_batch(runtime))["loss"]
        if not (trial := task_parameters(model, task)):
            return
        gradients = torch.autograd.grad(loss.mean(), list(trial.values()), allow_unused=True)
        own = task_parameters(self.model, self.task)
        if unused := [name for name, gradient in zip(trial, gradients, strict=True) if gradient is None]:
            log.info("Not trained, since the loss gives them no gradient: %s.", some(unused, 3))
        for name in unused:
            own[name].requires_grad_(False)


def trainer_settings(job: Job) -> TrainerSettings:
    """A resumed run keeps its global batch, whatever the rank count is now. Given weights are scored."""
    section = dict(job.config["trainer"])
    if job.has_checkpoint:
        section |= {"batch_size": job.earlier["batch_size"], "batch_size_per_rank": None}
    if job.config["weights"]:
        section["eval_at_start"] = True
    return settings(TrainerSettings, "trainer", section)


def load_task(task: Task, checkpoint: Checkpoint) -> None:
    task.load_state_dict(checkpoint.get("task", task.state_dict()))
    task.confidence_temperature = checkpoint.get("temperature", 1.0)


def seed_initial_weights(seed: int) -> None:
    Runtime().seed(generator_seed(seed, Purpose.WEIGHTS))


def set_up_task(task: object, loss: Loss, metrics: dict[str, Metric], data: PreparedData) -> None:
    if not isinstance(task, Task):
        raise UserError(f"task must be a subclass of ddp_suite.tasks.Task, not {type(task).__name__}.")
    largest = max((len(images) for name, images in data.splits.items() if name != "train"), default=0)
    task.setup(data.classes, loss, metrics, largest)
