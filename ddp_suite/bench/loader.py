"""`bench loader`: the input pipeline alone, as far as normalised batches on the device."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace

from torch.utils.data import DataLoader

from ddp_suite.backends.runtime import Runtime
from ddp_suite.bench.reference import Reference
from ddp_suite.bench.settings import BenchSettings
from ddp_suite.bench.steps import time_steps
from ddp_suite.data.images import StoredImages
from ddp_suite.data.order import MicroBatch
from ddp_suite.runs.bench import BenchResult, Row
from ddp_suite.training.components import Components

OURS = "ddp-suite"
THEIRS = "DataLoader"
_BATCHES_PER_WORKER = 10
_NOTABLE = 0.1
"""A smaller share of the step, or a smaller gain, is within the noise."""


def measure(components: Components, runtime: Runtime, settings: BenchSettings) -> BenchResult:
    world = runtime.world
    dataset = components.data
    # Mixing would cost the same after either loader.
    components.augment.mixup = components.augment.cutmix = 0
    chosen = world.broadcast(components.training_loader(runtime).workers)
    counts = (
        _worker_counts(world.broadcast(runtime.cores)) if settings.workers == "auto" else settings.workers
    )
    reference = Reference.of(dataset.source.train, dataset.preprocessing, components.augment)
    timer = _Timer(components, runtime, settings)
    rows = []
    for workers in sorted({*counts, chosen}):
        rows.append(timer.ours(workers))
        if reference:
            rows.append(timer.theirs(reference, workers))
    model = time_steps(components, runtime, settings.seconds, loading=False).images_per_second
    streams = isinstance(dataset.splits["train"], StoredImages)
    verdict = judge(rows, chosen, model, streams, has_transforms=bool(components.augment.transforms))
    if dataset.is_cached("train"):
        verdict = (
            f"Ours reads its cache, which was built beforehand; DataLoader decodes the files.\n{verdict}"
        )
    return BenchResult({"loader": rows}, verdict, {"model_images_per_second": model})


def _worker_counts(cores: int) -> list[int]:
    return [0, *(2**power for power in range(cores.bit_length())), cores]


@dataclass(frozen=True)
class _Timer:
    components: Components
    runtime: Runtime
    settings: BenchSettings

    def _epochs(self, workers: int) -> list[list[MicroBatch]]:
        """This rank's micro-batches. Both loaders get the same ones."""
        world = self.runtime.world
        per_epoch = self.components.order(world.size).steps_per_epoch
        steps = min(per_epoch, self.settings.max_batches)
        # Enough that what the workers prepared during the first epoch hardly counts.
        count = max(self.settings.epochs, 1 + math.ceil(_BATCHES_PER_WORKER * workers / steps))
        return [
            [each for each in self.components.micro_batches(world, start, start + steps) if not each.is_empty]
            for start in range(0, count * per_epoch, per_epoch)
        ]

    def ours(self, workers: int) -> Row:
        components = replace(self.components, data=replace(self.components.data, workers=workers))
        epochs = self._epochs(workers)
        with closing(components.training_loader(self.runtime).batches(itertools.chain(*epochs))) as batches:
            return self._row(OURS, workers, epochs, lambda: next(batches))

    def theirs(self, reference: Reference, workers: int) -> Row:
        epochs = self._epochs(workers)
        device = self.runtime.device

        def batches() -> Generator[object, None, None]:
            # One pass over all the epochs, which spares it the pause that a script has between them.
            samples = [micro_batch.samples.tolist() for micro_batch in itertools.chain(*epochs)]
            for images, labels in DataLoader(
                reference,
                batch_sampler=samples,
                num_workers=workers,
                pin_memory=self.runtime.is_accelerator,
                multiprocessing_context="fork" if workers else None,
            ):
                yield images.to(device, non_blocking=True), labels.to(device, non_blocking=True)

        with closing(batches()) as loaded:
            return self._row(THEIRS, workers, epochs, lambda: next(loaded))

    def _row(
        self, loader: str, workers: int, epochs: list[list[MicroBatch]], fetch: Callable[[], object]
    ) -> Row:
        def wait() -> float:
            self.runtime.watchdog.note(f"timing {loader} with {workers} workers")
            start = time.perf_counter()
            fetch()
            self.runtime.synchronize()
            return time.perf_counter() - start

        self.runtime.world.all_gather(None)
        waits = self.runtime.world.all_gather([[wait() for _ in micro_batches] for micro_batches in epochs])
        counts = self.runtime.world.all_gather(
            [sum(len(micro_batch.samples) for micro_batch in micro_batches) for micro_batches in epochs]
        )

        def speed(part: slice) -> float:
            seconds = max(sum(map(sum, rank[part])) for rank in waits)
            return sum(sum(rank[part]) for rank in counts) / seconds

        first = speed(slice(1))
        later = speed(slice(1, None))
        size = len(self.components.data.splits["train"])
        latencies = sorted(1000 * seconds for rank in waits for epoch in rank[1:] for seconds in epoch)
        return {
            "name": f"{loader}, {workers} workers",
            "loader": loader,
            "workers": workers,
            "images_per_second": later,
            "median_ms": statistics.median(latencies),
            "p95_ms": latencies[int(0.95 * len(latencies))],
            "epoch_seconds": size / later,
            "first_epoch_seconds": size / first,
            "batch_seconds": waits,
        }


def judge(rows: list[Row], workers: int, model: float, streams: bool, has_transforms: bool) -> str:
    """`workers` is the count that training would use, and `model` its speed on ready batches."""
    ours = {row["workers"]: row["images_per_second"] for row in rows if row["loader"] == OURS}
    theirs = [row["images_per_second"] for row in rows if row["loader"] == THEIRS]
    used = ours[workers]
    best = max(ours, key=ours.__getitem__)
    speeds = f"With {workers} workers a rank, as in training, the loader gives {used:,.0f} images/s"
    speeds += (
        f": {used / max(theirs):.1f}x DataLoader's best." if theirs else ". DataLoader has no twin of it."
    )
    speeds += f"\nOn ready batches the model takes {model:,.0f} images/s."
    # Without workers, loading and training take turns. With them, they overlap.
    waiting = 1 - used / model if workers else model / (model + used)
    if waiting < _NOTABLE:
        return f"{speeds}\nThe model is the bottleneck, so a faster loader would gain little."
    remedies = {
        f"set loader.workers={best}": ours[best] > (1 + _NOTABLE) * used or (best > workers == 0),
        "set loader.cache=true, with loader.cache_dir on a local disk": streams,
        "drop some augment.transforms, which run image by image": has_transforms,
    }
    advice = [remedy for remedy, applies in remedies.items() if applies] or ["give each rank more cores"]
    bottleneck = "loader" if used < model else "model"
    return (
        f"{speeds}\nThe {bottleneck} is the bottleneck. "
        f"Training would wait for data {waiting:.0%} of the time. To wait less, {', or '.join(advice)}."
    )
