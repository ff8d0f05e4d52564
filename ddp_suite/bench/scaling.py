"""`bench scaling`: throughput by rank count, with each rank's batch and cores held fixed."""

from dataclasses import replace

from ddp_suite.backends.runtime import Runtime
from ddp_suite.bench.settings import BenchSettings
from ddp_suite.bench.steps import time_steps
from ddp_suite.errors import counted
from ddp_suite.runs.bench import BenchResult, Row
from ddp_suite.training.components import Components


def rank_counts(ranks: int, per_host: int) -> list[int]:
    """Powers of two, one whole host, and all. Only divisors, so that `sync.shards` suits each."""
    wanted = {*(2**power for power in range(ranks.bit_length())), per_host, ranks}
    return sorted(count for count in wanted if ranks % count == 0)


def measure(components: Components, runtime: Runtime, settings: BenchSettings) -> BenchResult:
    world = runtime.world
    rows = list[Row]()
    per_rank = max(2, components.order(world.size).batch_size // world.size)
    weak = replace(components, settings=replace(components.settings, batch_size_per_rank=per_rank))
    for count in rank_counts(world.size, world.broadcast(world.placement.local_size)):
        part = runtime.first_ranks(count)
        step = world.broadcast(part and time_steps(weak, part, settings.seconds, loading=True))
        assert step
        alone = rows[0]["images_per_second"] if rows else step.images_per_second
        rows.append(
            {
                "name": counted(count, "rank"),
                "ranks": count,
                "batch_size": step.images,
                "images_per_second": step.images_per_second,
                "speedup": step.images_per_second / alone,
                "efficiency": step.images_per_second / (alone * count),
                "step_ms": 1000 * step.seconds,
                "sync_ms": 1000 * step.sync_seconds,
                "data_ms": 1000 * step.data_seconds,
            }
        )
    last = rows[-1]
    data, sync = (last[key] / last["step_ms"] for key in ("data_ms", "sync_ms"))
    verdict = f"One rank takes {last['images_per_second']:,.0f} images/s. Of its step, data takes {data:.0%}."
    if world.size > 1:
        verdict = (
            f"{last['name']} are {last['speedup']:.2f}x as fast as one, "
            f"an efficiency of {last['efficiency']:.0%}. "
            f"Of their step, sync takes {sync:.0%} and data {data:.0%}."
        )
    return BenchResult({"scaling": rows}, verdict)
