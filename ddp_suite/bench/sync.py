"""`bench sync`: all-reduce by size, and the training step by way of syncing."""

import statistics
import time
from dataclasses import replace

import torch

from ddp_suite.backends.runtime import Runtime
from ddp_suite.bench.settings import BenchSettings
from ddp_suite.bench.steps import time_steps
from ddp_suite.runs.bench import BenchResult, Row
from ddp_suite.training.components import Components
from ddp_suite.training.exact import ExactSync
from ddp_suite.training.sync import AllReduceSync, DdpSync, GradientSync

_NO_SYNC = "no sync"
_REPEATS = range(5, 201)


def measure(components: Components, runtime: Runtime, settings: BenchSettings) -> BenchResult:
    gradient = 4 * sum(
        parameter.numel() for parameter in components.model.parameters() if parameter.requires_grad
    )
    ladder = [size for power in range(10, 33, 2) if (size := 2**power) <= settings.max_mb * 2**20]
    sizes = sorted({*ladder, gradient})
    sums = [_time_sums(size, runtime, settings.seconds / len(sizes)) for size in sizes]
    sums[sizes.index(gradient)]["name"] += " (the gradient)"
    steps: list[Row] = []
    for name, sync in _strategies(components, runtime).items():
        step = time_steps(replace(components, sync=sync), runtime, settings.seconds, loading=False)
        times = {"step_ms": 1000 * step.seconds, "sync_ms": 1000 * step.sync_seconds}
        steps.append({"name": name, **times, "images_per_second": step.images_per_second})
    lossless = [row for row in steps[1:] if "bf16" not in row["name"]]
    best = min(lossless, key=lambda row: row["step_ms"])
    verdict = (
        f"The fastest without rounding is {best['name']}, at {best['step_ms']:.4g} ms a step against "
        f"{steps[0]['step_ms']:.4g} ms with {_NO_SYNC}."
    )
    if not torch.are_deterministic_algorithms_enabled():
        verdict += "\nThe row of sync=exact has this job's threads and kernels. Add sync=exact to pin them."
    return BenchResult({"all_reduce": sums, "steps": steps}, verdict)


def _strategies(components: Components, runtime: Runtime) -> dict[str, GradientSync]:
    """Named by their overrides. All cut the step alike, so only the syncing differs."""
    ddp = components.sync if isinstance(components.sync, DdpSync) else DdpSync()
    ranks = runtime.world.size
    micro_batches = ddp.micro_batches_per_step(
        components.order(ranks).batch_size, components.settings.largest_pass, ranks
    )
    can_be_exact = 2 * micro_batches <= components.order(ranks).batch_size and not (
        runtime.compile or runtime.sync_batchnorm
    )
    return {
        _NO_SYNC: GradientSync(),
        "sync=ddp": replace(ddp, compress_bf16=False),
        "sync=ddp sync.compress_bf16=true": replace(ddp, compress_bf16=True),
        "sync=allreduce": AllReduceSync(),
        "sync=allreduce sync.flatten=false": AllReduceSync(flatten=False),
        **({f"sync=exact sync.shards={micro_batches}": ExactSync(micro_batches)} if can_be_exact else {}),
    }


def _time_sums(size: int, runtime: Runtime, seconds: float) -> Row:
    world = runtime.world
    tensor = torch.zeros(size // 4, device=runtime.device)

    def run(repeats: int) -> list[float]:
        world.all_gather(None)
        own = []
        for _ in range(repeats):
            runtime.watchdog.note(f"summing {size} bytes")
            start = time.perf_counter()
            runtime.collectives.start_sum(tensor)()
            runtime.synchronize()
            own.append(time.perf_counter() - start)
        return [max(times) for times in zip(*world.all_gather(own), strict=True)]

    times = run(min(max(round(seconds / min(run(3))), _REPEATS[0]), _REPEATS[-1]))
    median = statistics.median(times)
    return {
        "name": f"{size / 2**20:.4g} MiB" if size >= 2**20 else f"{size / 2**10:.4g} KiB",
        "bytes": size,
        "median_ms": 1000 * median,
        "p95_ms": 1000 * statistics.quantiles(times, n=20, method="inclusive")[-1],
        "gb_per_second": size / median / 1e9,
        # What each link carries in a ring, which can be held against the network's rating.
        "bus_gb_per_second": size / median / 1e9 * 2 * (world.size - 1) / world.size,
    }
