"""The model, its task and their optimizer, taking one step at a time."""

import gc
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.loader import Batch
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.randomness import Purpose, generator_seed
from ddp_suite.errors import some
from ddp_suite.models.freezing import held_in_evaluation, start_training
from ddp_suite.runs.logs import log
from ddp_suite.tasks import Task
from ddp_suite.training.added_groups import AddedGroups
from ddp_suite.training.checkpoint import TrainingState
from ddp_suite.training.components import Components
from ddp_suite.training.optimizers import (
    group_steps,
    load_optimizer_state,
    start_momentum_at_zero,
    undecayed_names,
)
from ddp_suite.training.progress import Meter
from ddp_suite.training.stopwatch import Stopwatch
from ddp_suite.training.sync import DdpSync


class _Objective(nn.Module):
    """One module for the model and the task, so that a sync covers the parameters of both."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self.task = task

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.task.training_step(self.model, batch)


class Learner:
    def __init__(self, components: Components, runtime: Runtime, state: TrainingState | None) -> None:
        """`state` is from a checkpoint, whose weights the model and the task already have."""
        self._components = components
        self._runtime = runtime
        self._sync = components.sync
        ranks = runtime.world.size
        factory = components.optimizer
        self._held = held_in_evaluation(components.model)
        model = start_training(runtime.for_training(runtime.place(components.model)), self._held)
        self.task = components.task.to(runtime.device)
        runtime.broadcast([*model.state_dict().values(), *self.task.state_dict().values()])
        self._scaler = runtime.loss_scaler()
        # Only a fused optimizer can skip a step without the host's asking the device whether to.
        fused = runtime.can_fuse and not (self._scaler.is_enabled() and factory.dampens)
        # They decide the optimizer's groups, so a run keeps those that it began with.
        self._undecayed = state.get("undecayed", []) if state else undecayed_names(model)
        batch_size = components.order(ranks).batch_size
        optimizer = factory.build(model, self.task, batch_size, fused, self._undecayed)
        if state:
            load_optimizer_state(optimizer, state["optimizer"], state["group_steps"])
        self.model, self.optimizer = runtime.optimize(model, optimizer)
        self.schedule = components.build_schedule(self.optimizer, ranks)
        self._added_groups = AddedGroups(self.optimizer, self.model, self.task)
        if state:
            self.schedule.load_state_dict(state["schedule"])
            if state["loss_scale"]:
                self._scaler.load_state_dict(state["loss_scale"])
        self.stopwatch = Stopwatch(runtime)
        compiled = runtime.compiled(self.model, len(set(components.settings.scales)))
        self._objective = _Objective(compiled, self.task)
        self._unread: list[tuple[MicroBatch, dict[str, Tensor]]] = []
        self._passes_by_size = Counter[torch.Size]()
        self.is_warming_up = False
        """Whether a pass since `read_meter` was among the first of its size."""
        self.gradient_norm = torch.tensor(math.nan)
        self._count_groups()
        self._attach_sync()

    @property
    def loss_scale(self) -> float:
        """By which the gradients are too large until `update`. This waits for the device."""
        return self._scaler.get_scale()

    def restore_added_groups(self, state: TrainingState) -> None:
        if saved := state["added_groups"]:
            self._added_groups.restore(saved)
            load_optimizer_state(self.optimizer, state["optimizer"], state["group_steps"])

    def step(self, step: int, batches: Iterator[tuple[MicroBatch, Batch]], measure_norm: bool) -> None:
        """Nothing here makes the host wait for the device."""
        self.stopwatch.begin_step()
        self.sum_gradients(step, batches)
        self.update(measure_norm)

    def sum_gradients(self, step: int, batches: Iterator[tuple[MicroBatch, Batch]]) -> None:
        if len(self.optimizer.param_groups) != self._group_count:
            self._take_in_added_groups()
        self.schedule.apply(step)
        self._runtime.watchdog.note(f"waiting for the data of step {step + 1}")
        for micro_batch, batch in batches:
            self.stopwatch.lap("data")
            self._runtime.watchdog.note(f"in step {step + 1}")
            if micro_batch.is_empty:
                self._contribute_zero(micro_batch)
            else:
                self._accumulate(micro_batch, batch)
            if micro_batch.is_last:
                break
        self._sync.finish()

    def update(self, measure_norm: bool) -> None:
        limit = self._components.settings.clip_grad_norm
        if limit or measure_norm:
            self._scaler.unscale_(self.optimizer)
            gradients = [p.grad for p in self._objective.parameters() if p.grad is not None]
            self.gradient_norm = torch.nn.utils.get_total_norm(gradients)
            if limit:
                torch.nn.utils.clip_grads_with_norm_(self._objective.parameters(), limit, self.gradient_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        self.stopwatch.lap("compute")

    def read_meter(self) -> tuple[Meter, int | None]:
        """This rank's sums since the last reading, and the first step at which one was not finite."""
        unread = self._unread
        self._unread = []
        self.is_warming_up = False
        scalars = [value for _, sums in unread for value in sums.values()]
        on_host = iter(torch.stack(scalars).tolist() if scalars else ())
        total = Meter()
        for micro_batch, names in unread:
            sums = {name: next(on_host) for name in names}
            if not all(map(math.isfinite, sums.values())):
                return total, micro_batch.step + 1
            total += Meter.of(sums, len(micro_batch.samples))
        return total, None

    def state_dict(self) -> TrainingState:
        return {
            "optimizer": self.optimizer.state_dict()["state"],
            "group_steps": group_steps(self.optimizer),
            "undecayed": self._undecayed,
            "added_groups": self._added_groups.update(),
            "schedule": self.schedule.state_dict(),
            "loss_scale": self._scaler.state_dict(),
        }

    def _accumulate(self, micro_batch: MicroBatch, batch: Batch) -> None:
        runtime = self._runtime
        count = len(micro_batch.samples)
        self._passes_by_size[batch.images.shape] += 1
        self.is_warming_up |= self._passes_by_size[batch.images.shape] <= runtime.warm_up_passes
        runtime.seed(
            generator_seed(self._components.seed, Purpose.DROPOUT, micro_batch.step, micro_batch.index)
        )
        if runtime.replays_graphs:
            torch.compiler.cudagraph_mark_step_begin()
            if not micro_batch.is_last:  # Or the gradients would lie where the next replay writes.
                self._sync.gradients()
        with self._sync.computing(micro_batch):
            with runtime.autocast():
                values = self._forward(Batch(runtime.in_layout(batch.images), batch.targets, batch.own_share))
            loss = values["loss"].mean() if values["loss"].dim() else values["loss"]
            self._scaler.scale(loss * (count / micro_batch.step_size)).backward()
            sums = {name: _summed(value.detach(), count) for name, value in values.items()}
            self._unread.append((micro_batch, sums))

    def _contribute_zero(self, micro_batch: MicroBatch) -> None:
        """A rank with no images must still join every collective, SyncBatchNorm's too."""
        count = 0 if self._runtime.sync_batchnorm and micro_batch.step_size else 2
        batch = self._components.example_batch(self._runtime, count)
        with self._eagerly(), self._sync.computing(micro_batch), self._without_effect():
            # On no images SyncBatchNorm sends its input's type, where the other ranks send float32.
            with self._runtime.autocast() if count else nullcontext():
                loss = self._forward(batch)["loss"]
            self._scaler.scale(loss.sum() * 0).backward()

    @contextmanager
    def _without_effect(self) -> Iterator[None]:
        """Gradients are zero even if the made-up batch has no finite loss, and buffers are put back."""
        before = [buffer.clone() for buffer in self._objective.buffers()]
        with ExitStack() as hooks:
            for parameter in self._synced:
                hooks.enter_context(parameter.register_hook(_zeroed))
            yield
        for buffer, old in zip(self._objective.buffers(), before, strict=True):
            buffer.copy_(old)

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._objective.parameters() if parameter.requires_grad]

    def _attach_sync(self) -> None:
        self._synced = self._trainable()
        if isinstance(self._sync, DdpSync) and not self._runtime.world.is_serial:
            self._sync.expects_unused = self._leaves_some_unused()
        self._forward = self._sync.attach(self._objective, self._runtime, self.stopwatch)
        # DDP rearranges its buckets, and so its sums, after one pass. A resumed run must not differ.
        if not self._runtime.world.is_serial:
            self._contribute_zero(MicroBatch(np.arange(0)))
            self._sync.finish()
            self._objective.zero_grad()

    def _leaves_some_unused(self) -> bool:
        """As the loss does an auxiliary head's parameters. DDP would wait for their gradients."""
        self._objective.zero_grad()
        with self._eagerly(), self._without_effect():
            with self._runtime.autocast():
                loss = self._objective(self._components.example_batch(self._runtime))["loss"]
            loss.sum().backward()
        unused = [
            name for name, p in self._objective.named_parameters() if p.requires_grad and p.grad is None
        ]
        self._objective.zero_grad()
        if unused:
            log.info("No gradient in a trial step: %s.", some(unused, 3))
        return self._runtime.world.any(bool(unused))

    def _eagerly(self) -> AbstractContextManager[object]:
        """A made-up batch is not worth compiling a graph for."""
        return torch.compiler.set_stance("force_eager") if self._runtime.compile else nullcontext()

    def _count_groups(self) -> None:
        self._group_count = len(self.optimizer.param_groups)
        start_momentum_at_zero(self.optimizer)

    def _take_in_added_groups(self) -> None:
        self._count_groups()
        self._added_groups.update()
        if set(self._trainable()) != set(self._synced):  # Some were unfrozen.
            for part in self._held:
                start_training(part, [part])
            self._attach_sync()
            gc.collect()  # Frees the earlier DDP wrapper's buckets.


def _summed(value: Tensor, count: int) -> Tensor:
    """From a mean, or from a value for each image."""
    return value.sum(dtype=torch.float32) if value.dim() else value.float() * count


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    """On no images, SyncBatchNorm gives its parameters none."""
    return None if gradient is None else torch.zeros_like(gradient)
