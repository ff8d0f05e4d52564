"""The micro-batch that fits, from the tensors of one small pass. A CPU job cannot try: it would be killed."""

import copy
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_suite.backends.runtime import Runtime
from ddp_suite.errors import UserError
from ddp_suite.models.export import example_input
from ddp_suite.models.freezing import held_in_evaluation, start_training
from ddp_suite.runs.logs import log
from ddp_suite.training.components import Components
from ddp_suite.training.exact import ExactSync

_TRIAL_IMAGES = 5  # Hardly any parameter has as many values as an activation of that many.
_USABLE_SHARE = 0.8  # Of the free memory. The rest goes to workspaces and to gaps between blocks.
_COPIES = 2  # Of every weight: the model that trains, and the one that is scored.
_MORE_COPIES = 6  # Of one that trains: its gradient, a bucket, two moments, an average, and 16-bit casts.


class PeakMemory(TorchDispatchMode):
    """Of the tensors that are made within it, but for those with as many values as a parameter."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ignored = {parameter.numel() for parameter in model.parameters()}
        self._known = weakref.WeakSet[torch.UntypedStorage]()
        self._alive = 0
        self.peak = 0

    def __torch_dispatch__(
        self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._known.update(given.untyped_storage() for given in args if _has_storage(given))
        answer = operator(*args, **kwargs or {})
        for made in filter(_has_storage, answer if isinstance(answer, tuple | list) else [answer]):
            if (storage := made.untyped_storage()) not in self._known and made.numel() not in self._ignored:
                self._known.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return answer

    def _count(self, size: int) -> None:
        self._alive += size
        self.peak = max(self.peak, self._alive)


def _has_storage(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


class Needs(NamedTuple):
    """In bytes."""

    fixed: float
    per_image: float

    def most_images(self, free_bytes: int) -> int:
        return int((_USABLE_SHARE * free_bytes - self.fixed) / self.per_image)


def _needs_of(components: Components, runtime: Runtime) -> Needs:
    """This rank works them out alone."""
    runtime = runtime.alone()
    model, task = copy.deepcopy((components.model, components.task))
    start_training(runtime.for_training(runtime.place(model)), held_in_evaluation(model))
    whole = nn.ModuleList([model, task.to(runtime.device)])
    if not components.adapt.takes_steps:
        whole.requires_grad_(False)
    count = min(_TRIAL_IMAGES, len(components.data.splits["train"]))
    with PeakMemory(whole) as memory:
        with runtime.autocast():
            loss = task.training_step(model, components.example_batch(runtime, count))["loss"]
        if loss.requires_grad:
            loss.sum().backward()
    per_image = memory.peak / count + 2 * example_input(components.data.preprocessing, 1).nbytes
    fixed = sum(p.nbytes * (_COPIES + _MORE_COPIES * p.requires_grad) for p in whole.parameters())
    return Needs(fixed, per_image * runtime.hardware.activation_overhead)


def _halved_until(size: int, most: int) -> int:
    """Halving keeps the answer the same while the free memory varies a little."""
    while size > max(most, 2):
        size = -(-size // 2)
    return size


def with_a_micro_batch_that_fits(components: Components, runtime: Runtime, earlier: int | None) -> Components:
    """For `trainer.micro_batch_size=auto`. A resumed run keeps its `earlier` one, if that still fits."""
    if components.settings.micro_batch_size != "auto":
        return components
    world = runtime.world
    with runtime.watchdog.during("finding the micro-batch that fits"):
        needs = _needs_of(components, runtime)
    world.any(False)  # Each rank looks once all have loaded their kernels and started their threads.
    free_bytes = runtime.free_memory()
    most = world.reduce(needs.most_images(free_bytes), min)
    whole = components.micro_batch_size(world.size)
    size = _halved_until(min(whole, earlier or whole), most)
    if most < 2:
        raise UserError(
            f"Even 2 images a pass would not fit in a rank's {free_bytes / 2**30:.1f} GiB. Try "
            "backend.checkpoint_activations=true, a lower dataset.image_size, or a smaller model."
        )
    chosen = replace(components.settings, micro_batch_size=size if size < whole else None)
    if not chosen.eval_batch_size:
        usual = chosen.evaluation_batch_size(components.order(world.size).batch_size)
        chosen = replace(chosen, eval_batch_size=_halved_until(usual, most))
    log.info("trainer.micro_batch_size=auto is %d. About %s images a pass would fit.", size, f"{most:,}")
    return replace(components, settings=chosen)


def advice_on_memory(components: Components, runtime: Runtime, free_bytes: int) -> str | None:
    """After running out of the bytes that were free at the start. None if something else has taken them."""
    size = components.micro_batch_size(runtime.world.size)
    most = 0
    with suppress(RuntimeError, MemoryError):
        most = _needs_of(components, runtime).most_images(free_bytes)
    if not 2 <= most < size:
        return None
    fitting = _halved_until(size, most)
    remedy = f"trainer.micro_batch_size={fitting}"
    if isinstance(components.sync, ExactSync):
        remedy = f"sync.shards={-(-components.order(runtime.world.size).batch_size // fitting)}"
    return (
        f"Out of memory with {size} images a pass. {remedy} should fit, at the same global batch. "
        "backend.checkpoint_activations=true saves memory too."
    )
