"""Taking the job's steps on every rank, and handing what they computed to the reference on rank 0."""

import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.backends.transfers import are_finite
from ddp_suite.data.loader import Batch
from ddp_suite.data.order import MicroBatch
from ddp_suite.launch.watchdog import Sign
from ddp_suite.runs.logs import log
from ddp_suite.training.components import Components
from ddp_suite.training.learner import Learner
from ddp_suite.training.progress import Timetable
from ddp_suite.training.sync import DdpSync
from ddp_suite.verify.dropout import NoDropout, turn_off_dropout_layers
from ddp_suite.verify.reference import Reference
from ddp_suite.verify.stages import Stages, shown
from ddp_suite.verify.tracing import Named, Trace, Tracer, named_on_host

_MOST_SKIPPED_STEPS = 20  # While fp16's loss scale comes down from 65,536.


@dataclass(frozen=True)
class VerifySettings:
    steps: PositiveInt = 3


class Verification:
    """Every rank makes one and runs it. Rank 0's has the findings."""

    def __init__(self, components: Components, runtime: Runtime) -> None:
        self._components = components
        self._runtime = runtime
        self._world = runtime.world
        self.reference = Reference(components, self._world.size) if self._world.is_leader else None
        self._learner = learner = Learner(components, runtime, None)
        self._whole = nn.ModuleDict({"model": learner.model, "task": learner.task})
        turn_off_dropout_layers(self._whole)
        self._tracer = Tracer(self._whole, self._world.rank)
        self._passes_are_joined = any(isinstance(m, nn.SyncBatchNorm) for m in self._whole.modules())
        if self._passes_are_joined:  # The joined pass could not pair each rank's images apart.
            components.augment.mixup = components.augment.cutmix = 0
        is_compressed = isinstance(components.sync, DdpSync) and components.sync.compress_bf16
        has_short_weights = any(p.element_size() < 4 for p in self._whole.parameters())
        is_tf32 = runtime.precision == "fp32" and runtime.hardware.multiplies_in_tf32
        self.stages = Stages("tf32" if is_tf32 else runtime.precision, is_compressed or has_short_weights)
        self.steps = 0

    def run(self, steps: int) -> None:
        """Stops after a step that differs."""
        components = self._components
        world = self._world
        planned = Timetable(components.settings, components.order(world.size).steps_per_epoch).total_steps
        loader = components.training_loader(self._runtime)
        with closing(loader.batches(components.full_micro_batches(world))) as batches:
            for taken in range(steps + _MOST_SKIPPED_STEPS):
                may_skip = self._runtime.precision == "fp16" and taken - self.steps < _MOST_SKIPPED_STEPS
                self.steps += self._step(min(taken, planned - 1), batches, may_skip)
                if self.steps == steps or world.broadcast(bool(self.stages.first_difference)):
                    return

    def _step(self, schedule_step: int, batches: Iterator[tuple[MicroBatch, Batch]], may_skip: bool) -> bool:
        """Whether it was compared. One that loss scaling skips is not."""
        learner = self._learner
        before = self._state()
        scale = learner.loss_scale
        with NoDropout():
            learner.sum_gradients(schedule_step, self._tracer.following(batches, scale))
        traces = self._tracer.take()
        gradients = {name: p.grad for name, p in self._whole.named_parameters() if p.grad is not None}
        summed = {name: value.float() / scale for name, value in named_on_host(gradients).items()}
        learner.update(measure_norm=False)
        if may_skip and self._world.any(not all(are_finite(summed.values()))):
            return False
        step = traces[0].micro_batch.step
        after = self._state()
        log.info("Comparing step %d", step + 1)
        with self._runtime.watchdog.during(f"comparing step {step + 1} with the CPU"):
            if self.reference:
                self.reference.begin_step(before, self.stages)
            for own in traces:
                self._check_round(own)
            if self.reference:
                self.reference.check_update(step, schedule_step, summed, after)
        self._check_ranks(step, {name: after[name] for name, _ in self._whole.named_parameters()})
        return True

    def _state(self) -> Named:
        """Part by part: only the model's own `state_dict` gives IPEX's float32 weights."""
        states = {part: module.state_dict() for part, module in self._whole.items()}
        return named_on_host({f"{part}.{k}": v for part, state in states.items() for k, v in state.items()})

    def _check_round(self, own: Trace) -> None:
        """One trace at a time, so that rank 0's memory does not grow with the ranks."""
        joined = []
        for rank in range(self._world.size):
            with self._runtime.watchdog.during("waiting for rank 0's comparison", Sign.NOTES):
                trace = self._world.hand_over(own, rank)
            if self.reference and trace and not trace.micro_batch.is_empty:
                self.reference.check_batch(trace)
                if self._passes_are_joined:
                    joined.append(trace)
                else:
                    self.reference.check_pass(trace)
        if self.reference and joined:
            self.reference.check_pass(Trace.of_all(joined))

    def _check_ranks(self, step: int, weights: Named) -> None:
        own = {
            name: zlib.crc32(value.flatten().view(torch.uint8).numpy().data)
            for name, value in weights.items()
        }
        ranks = self._world.gather(own)
        for rank, theirs in enumerate(ranks[1:], 1):
            for name, checksum in theirs.items():
                place = f"{shown(name)} (step {step + 1}, ranks 0 and {rank})"
                self.stages.ranks.add(float(checksum != own[name]), place)
