"""Timing real training steps, with no callbacks and no evaluation."""

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.loader import Batch
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.workers import AHEAD
from ddp_suite.training.components import Components
from ddp_suite.training.learner import Learner

_FEWEST_STEPS = 3


@dataclass(frozen=True)
class StepTime:
    seconds: float
    """On the slowest rank."""
    sync_seconds: float
    data_seconds: float
    images: int

    @property
    def images_per_second(self) -> float:
        return self.images / self.seconds


def time_steps(
    components: Components, runtime: Runtime, seconds: float, loading: bool, scale: float = 1
) -> StepTime:
    """The mean whole step, over about that many seconds. Without `loading`, one batch is used again."""
    world = runtime.world
    model, task = copy.deepcopy((components.model, components.task))
    learner = Learner(replace(components, model=model, task=task), runtime, None)
    images = next(components.full_micro_batches(world)).step_size
    loader = components.training_loader(runtime)
    workers = world.reduce(loader.workers, max) if loading else 0
    with closing(loader.batches(components.full_micro_batches(world, scale))) as loaded:
        batches: Iterator[tuple[MicroBatch, Batch]] = loaded
        if not loading:
            first_step = _next_step(loaded)
            loaded.close()
            batches = itertools.cycle(first_step)

        def run(steps: int) -> StepTime:
            world.all_gather(None)
            learner.stopwatch.restart()
            for _ in range(steps):
                learner.step(0, batches, measure_norm=False)  # A torch scheduler could run out of steps.
            ranks = world.all_gather(learner.stopwatch.read())

            def mean(*phases: str) -> float:
                return sum(rank.get(phase, 0) for rank in ranks for phase in phases) / (steps * world.size)

            slowest = max(sum(rank.values()) for rank in ranks)
            return StepTime(slowest / steps, mean("sync_issue", "sync_wait"), mean("data"), images)

        run(runtime.warm_up_passes)
        for _ in range(AHEAD * workers):  # What the workers have queued meanwhile would hide their pace.
            runtime.watchdog.note("emptying the workers' queue")
            _next_step(batches)
        cycle = max(1, workers)  # Workers that fall behind stall every n-th step.
        steps = max(_FEWEST_STEPS, round(seconds / run(cycle).seconds))
        return run(cycle * math.ceil(steps / cycle))


def _next_step(batches: Iterator[tuple[MicroBatch, Batch]]) -> list[tuple[MicroBatch, Batch]]:
    own = [next(batches)]
    while not own[-1][0].is_last:
        own.append(next(batches))
    return own
