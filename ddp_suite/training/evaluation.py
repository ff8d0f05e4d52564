"""Scoring weights: every image once, and the same answer on any number of ranks."""

import copy
import itertools
import math
import mmap
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.backends.transfers import are_finite
from ddp_suite.data.loader import Batch, Loader
from ddp_suite.data.order import MicroBatch, evaluation_batches
from ddp_suite.data.randomness import Indices
from ddp_suite.data.to_device import to_device
from ddp_suite.launch.world import World
from ddp_suite.models.export import example_input
from ddp_suite.runs.records import Metrics
from ddp_suite.tasks import Classification, Task
from ddp_suite.tasks.calibration import calibration_samples
from ddp_suite.training.checkpoint import Weights
from ddp_suite.training.components import Components

_Arrays = dict[str | None, NDArray[Any]]
"""The task's predictions by name, and the targets under None."""
_MOST_PROBABILITIES_EACH_EPOCH = 2**23  # ImageNet's 50 million keep all ranks waiting for over a second.


@dataclass(frozen=True)
class Score:
    metrics: Metrics
    """With the images as `count`."""
    targets: Tensor | None = None
    predictions: dict[str, Tensor] = field(default_factory=dict)
    """What the task's `evaluation_step` gave for each image. These and the targets are on rank 0 only."""

    def true_and_predicted(self) -> tuple[Indices, Indices] | None:
        """Each image's classes, if the task predicts one."""
        if self.targets is None or "labels" not in self.predictions:
            return None
        return self.targets.numpy(), self.predictions["labels"].numpy()


class EvalLoader:
    """This rank's batches of a split. Its workers stay from one pass to the next, until `close`."""

    def __init__(self, loader: Loader, batch_size: int, world: World) -> None:
        self.loader = loader
        self.micro_batches = evaluation_batches(len(loader), batch_size, world.rank, world.size)
        self._batches: Generator[tuple[MicroBatch, Batch], None, None] | None = None

    def __iter__(self) -> Iterator[tuple[MicroBatch, Batch]]:
        self._batches = self._batches or self.loader.batches(itertools.cycle(self.micro_batches))
        return itertools.islice(self._batches, len(self.micro_batches))

    def close(self) -> None:
        if self._batches:
            self._batches.close()
        self._batches = None


@torch.no_grad()
def forward_passes(
    model: nn.Module, task: Task, passes: EvalLoader, runtime: Runtime
) -> Iterator[tuple[Indices, Tensor, Tensor]]:
    """Samples, logits and targets of this rank's batches. `model` is in evaluation mode."""
    model = runtime.folded(model, example_input(passes.loader.preprocessing, 1))
    for micro_batch, batch in passes:
        runtime.watchdog.note(f"evaluating image {micro_batch.samples[0]} of {len(passes.loader)}")
        with runtime.autocast():
            output = model(runtime.in_layout(batch.images))
        yield micro_batch.samples, task.logits(output), batch.targets


def score(
    model: nn.Module,
    task: Task,
    passes: EvalLoader,
    runtime: Runtime,
    calibrates: bool = False,
    is_brief: bool = False,
) -> Score:
    """`model` is the same on every rank. A brief score of a large split has no AUC."""
    images = len(passes.loader)
    is_plain = type(task) is Classification and not task.metrics and "auc" in task.higher_is_better()
    is_large = images * len(task.classes) > _MOST_PROBABILITIES_EACH_EPOCH
    thinned = _Thinned(task, images, passes.micro_batches) if is_brief and is_plain and is_large else None
    outputs = forward_passes(model, task, passes, runtime)
    return score_logits(task, passes.micro_batches, outputs, runtime, calibrates, thinned)


@torch.no_grad()
def score_logits(
    task: Task,
    batches: list[MicroBatch],
    outputs: Iterator[tuple[Indices, Tensor, Tensor]],
    runtime: Runtime,
    calibrates: bool,
    thinned: "_Thinned | None" = None,
) -> Score:
    """From this rank's part of a split. Every rank gets the metrics, and what the task has calibrated."""
    world = runtime.world
    own = _Predictions(batches)
    for samples, logits, targets in outputs:
        loss, predictions = task.evaluation_step(logits, targets)
        if thinned:
            thinned.take(samples, targets, loss, predictions)
        own.add(targets, loss, predictions)
    if thinned and calibrates:
        thinned.calibrate(world)
    found = Score({})
    if ranks := world.gather(own.on_host()):
        with runtime.watchdog.during("computing the metrics"):
            losses = [loss for _, own_losses, _ in ranks for loss in own_losses]
            found = _score_split(
                task, losses, _in_order([(samples, values) for samples, _, values in ranks]), calibrates
            )
    if calibrates and type(task).calibrate is not Task.calibrate:
        runtime.broadcast(task.buffers())
    metrics, task.confidence_temperature = world.broadcast((found.metrics, task.confidence_temperature))
    return replace(found, metrics=metrics)


class _Thinned:
    """Takes the probabilities out of a rank's predictions, and keeps those that calibration needs."""

    def __init__(self, task: Task, images: int, batches: list[MicroBatch]) -> None:
        self._task = task
        wanted = calibration_samples(images, len(task.classes))
        self._places = np.full(images, -1)
        self._places[wanted] = np.arange(len(wanted))
        own = [self._places[batch.samples] for batch in batches]
        self._kept = _Predictions([MicroBatch(each[each >= 0]) for each in own])

    def take(self, samples: Indices, targets: Tensor, loss: Tensor, predictions: dict[str, Tensor]) -> None:
        rows = to_device(np.flatnonzero(self._places[samples] >= 0), targets.device)
        kept = {"probabilities": predictions.pop("probabilities"), "confidence": predictions["confidence"]}
        self._kept.add(targets[rows], loss, {name: values[rows] for name, values in kept.items()})

    def calibrate(self, world: World) -> None:
        """On rank 0, to the temperature that all of them would give."""
        if ranks := world.gather(self._kept.on_host()):
            targets, predictions = _as_tensors(_in_order([(samples, values) for samples, _, values in ranks]))
            if predictions["probabilities"].sum().isfinite():
                self._task.calibrate(predictions, targets)


class _Predictions:
    """What one rank keeps of its batches, in tensors that are made once.

    A small tensor for each batch would sit in the memory that its logits have just freed, and the next
    batch's would no longer fit there.
    """

    def __init__(self, batches: list[MicroBatch]) -> None:
        self._samples = np.concatenate([np.arange(0), *(batch.samples for batch in batches)])
        self._losses = torch.empty(len(batches))
        self._values = dict[str | None, Tensor]()
        self._batches = self._images = 0

    def add(self, targets: Tensor, loss: Tensor, predictions: dict[str, Tensor]) -> None:
        values: dict[str | None, Tensor] = {None: targets}
        values.update(predictions.items())
        if not self._batches:
            self._losses = loss.new_empty(len(self._losses))
            self._values = {key: _room_for(len(self._samples), value) for key, value in values.items()}
        self._losses[self._batches] = loss
        for key, value in values.items():
            self._values[key][self._images : self._images + len(targets)] = value
        self._batches += 1
        self._images += len(targets)

    def on_host(self) -> tuple[Indices, list[float], _Arrays]:
        """As arrays, which pickle much faster than tensors."""
        return self._samples, self._losses.tolist(), {k: v.cpu().numpy() for k, v in self._values.items()}


def _room_for(images: int, like: Tensor) -> Tensor:
    """Off the heap, which keeps what is freed: split by a small block, it would not fit the next epoch's."""
    shape = torch.Size([images, *like.shape[1:]])
    if not (like.is_cpu and shape.numel()):
        return like.new_empty(shape)
    memory = mmap.mmap(-1, shape.numel() * like.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape)


def _in_order(ranks: list[tuple[Indices, _Arrays]]) -> _Arrays:
    if len(ranks) == 1:
        return ranks[0][1]
    size = sum(len(samples) for samples, _ in ranks)
    whole = {key: _room_for(size, torch.from_numpy(part)).numpy() for key, part in ranks[0][1].items()}
    for samples, parts in ranks:
        for key, part in parts.items():
            whole[key][samples] = part
    return whole


def _as_tensors(arrays: _Arrays) -> tuple[Tensor, dict[str, Tensor]]:
    predictions = {key: torch.from_numpy(values) for key, values in arrays.items() if key is not None}
    return torch.from_numpy(arrays[None]), predictions


def _score_split(task: Task, losses: list[float], arrays: _Arrays, calibrates: bool) -> Score:
    targets, predictions = _as_tensors(arrays)
    metrics = {"loss": math.fsum(losses) / len(targets)}
    if math.isfinite(metrics["loss"]):  # A user's metric need not cope with a model that has diverged.
        if calibrates:
            task.calibrate(predictions, targets)
        predictions |= task.decide(predictions)
        metrics |= {name: float(value) for name, value in task.score(predictions, targets).items()}
        for name, metric in task.metrics.items():
            metrics[name] = task.apply_metric(metric, predictions, targets)
    if not task.probability_columns():
        predictions.pop("probabilities", None)
    return Score(metrics | {"count": len(targets)}, targets, predictions)


class Diverged(Exception):
    pass


class Evaluator:
    """Holds a plain copy of the model with rank 0's weights, so a logged score is the saved file's."""

    def __init__(self, components: Components, runtime: Runtime) -> None:
        self._runtime = runtime
        self._task = components.task
        self._model = runtime.for_scoring(components.plain_model())
        batch_size = components.settings.evaluation_batch_size(
            components.order(runtime.world.size).batch_size
        )
        self._passes: dict[str, EvalLoader] = {
            split: EvalLoader(
                components.data.loader(split, runtime.device, runtime.cores), batch_size, runtime.world
            )
            for split in ("val", "test")
            if split in components.data.splits
        }
        self.step: int | None = None
        """When it last adopted weights."""
        # Some buffers, such as attention masks, are meant to be infinite.
        self._finite_keys = list(compress(self.weights, are_finite(self.weights.values())))

    @property
    def weights(self) -> Weights:
        return self._model.state_dict()

    @contextmanager
    def keeping_workers(self) -> Iterator[None]:
        """Score within this, which ends the loaders' workers."""
        try:
            yield
        finally:
            for passes in self._passes.values():
                passes.close()

    def standard_model(self) -> nn.Module:
        """A copy on the CPU, free of this runtime's speed-ups."""
        return Runtime().place(copy.deepcopy(self._model))

    def adopt(self, weights: Weights | None, step: int) -> None:
        """Every rank calls this, and gets the weights that rank 0 gave."""
        if weights and self._runtime.world.is_leader:
            self._model.load_state_dict(weights)
        own = self.weights
        self._runtime.broadcast(own.values())
        self._model.train().eval()  # LeViT and its kin keep what they derive from their weights until then.
        values = [*(own[key] for key in self._finite_keys), *self._task.parameters()]
        if not all(are_finite(values)):
            raise Diverged("The weights are no longer finite")
        self.step = step

    def score(self, *splits: str, is_brief: bool = False) -> dict[str, Score]:
        """Of those splits that the data has."""
        scores = {
            split: score(
                self._model, self._task, self._passes[split], self._runtime, split == "val", is_brief
            )
            for split in splits
            if split in self._passes
        }
        for split, found in scores.items():
            if not math.isfinite(found.metrics["loss"]):
                raise Diverged(f"The {split} loss is {found.metrics['loss']}")
        return scores


def as_metrics(scores: dict[str, Score]) -> Metrics:
    return {
        f"{split}_{k}": v for split, found in scores.items() for k, v in found.metrics.items() if k != "count"
    }
