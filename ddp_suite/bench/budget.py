"""`trainer.time_budget`: the steps that a run has time for, from a rehearsal of its parts."""

import copy
import gc
import itertools
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ddp_suite.backends.runtime import Runtime
from ddp_suite.bench.steps import time_steps
from ddp_suite.errors import UserError
from ddp_suite.training.checkpoint import save_checkpoint
from ddp_suite.training.components import Components
from ddp_suite.training.evaluation import EvalLoader, forward_passes

_REHEARSED_SHARE = 0.02
_LONGEST_REHEARSAL_SECONDS = 20
_SPARE_SHARE = 0.05  # A rehearsal has no callbacks, and the machine's pace varies.
_ENDING_SECONDS = 4  # For the plots and MLflow.
_FEWEST_WHOLE_EPOCHS = 20  # From here on, the last epoch is a whole one.


def steps_within(
    components: Components, runtime: Runtime, seconds_left: Callable[[], float], folder: Path
) -> int:
    """Every rank calls this, and gets the same answer."""
    world = runtime.world
    rehearsal = world.broadcast(min(_REHEARSED_SHARE * seconds_left(), _LONGEST_REHEARSAL_SECONDS))
    step = _seconds_of_a_mean_step(components, runtime, rehearsal)
    scoring = world.reduce(_seconds_to_score_an_image(components, runtime), max) / world.size
    with runtime.watchdog.during("timing a checkpoint"):
        saving = _seconds_to_save(components, folder) if world.is_leader else 0
    counts = components.data.image_counts()
    settings = components.settings
    val, test = (scoring * counts.get(split, 0) for split in ("val", "test"))
    validation = val + test * (settings.eval_split == "test")
    per_epoch = components.order(world.size).steps_per_epoch
    epoch = per_epoch * step + validation / settings.eval_every_epochs + saving
    ending = validation * (1 + settings.eval_at_start) + val + test + _ENDING_SECONDS
    epochs = world.broadcast(((1 - _SPARE_SHARE) * seconds_left() - ending) / epoch)
    steps = (
        per_epoch * math.floor(epochs) if epochs >= _FEWEST_WHOLE_EPOCHS else math.floor(epochs * per_epoch)
    )
    if steps < 1:
        raise UserError(
            f"trainer.time_budget={settings.time_budget} leaves no time to train, once the job has started "
            f"and about {ending:.0f} s are set aside for its scores. Raise it."
        )
    return steps


def _seconds_of_a_mean_step(components: Components, runtime: Runtime, rehearsal: float) -> float:
    """Under progressive resizing, each scale is timed."""
    stages = Counter(components.settings.scales)
    seconds = 0.0
    for scale, count in stages.items():
        own = replace(components, sync=copy.copy(components.sync))
        seconds += (
            count * time_steps(own, runtime, rehearsal / len(stages), loading=True, scale=scale).seconds
        )
        gc.collect()  # Frees the rehearsal's model and buckets.
    return seconds / stages.total()


def _seconds_to_score_an_image(components: Components, runtime: Runtime) -> float:
    """By the third batch, when the kernels have been chosen."""
    split = next((name for name in ("val", "test") if name in components.data.splits), None)
    if not split:
        return 0
    size = components.settings.evaluation_batch_size(components.order(runtime.world.size).batch_size)
    model = runtime.for_scoring(components.plain_model())
    task = copy.deepcopy(components.task).to(runtime.device)
    loader = components.data.loader(split, runtime.device, runtime.cores)
    with closing(EvalLoader(loader, size, runtime.alone().world)) as passes:
        passes.micro_batches = passes.micro_batches[:1] * 3
        marks = []
        for _ in forward_passes(model, task, passes, runtime):
            runtime.synchronize()
            marks.append(time.perf_counter())
    return min(end - start for start, end in itertools.pairwise(marks)) / min(size, len(loader))


def _seconds_to_save(components: Components, folder: Path) -> float:
    """best.pt, and last.pt with an optimizer's state. The first time also loads what writes them."""
    weights = components.model.state_dict()
    state = {key: value.clone() for key, value in weights.items()}
    marks = []
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        for _ in range(2):
            save_checkpoint(Path(scratch, "best.pt"), {"model": weights})
            save_checkpoint(Path(scratch, "last.pt"), {"model": weights, "task": state})
            marks.append(time.perf_counter())
    return marks[1] - marks[0]
