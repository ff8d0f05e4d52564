"""A row's speed, with its spread."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ddp_suite.reports.intervals import critical_value
from ddp_suite.reports.rows import Row, RunSummary

_STRETCHES = 5
_LEAST_SPREAD = 0.05  # A run that is steady in itself still differs from the next by about this share.


@dataclass(frozen=True)
class Speed:
    """Each run counts as one measurement, as uncertain as a fifth of it is: slow spells outlast a step."""

    images_per_second: float
    spread: float | None
    """The standard deviation over the stretches of all runs."""
    runs: int
    stretches: int

    @classmethod
    def of(cls, row: Row) -> "Speed | None":
        if not (runs := [run for run in row.runs if run.figures["images_per_second"]]):
            return None
        stretches = [speed for run in runs for speed in _stretches(run)]
        mean = row.mean("images_per_second") or 0
        spread = mean * statistics.stdev(map(math.log, stretches)) if len(stretches) > 1 else None
        return cls(mean, spread, len(runs), len(stretches))

    def against(self, other: "Speed", rows: int) -> Literal["faster", "slower", "tied"] | None:
        variance = 0.0
        for speed in (self, other):
            if speed.spread is None:
                return None
            variance += max(speed.spread / speed.images_per_second, _LEAST_SPREAD) ** 2 / speed.runs
        gap = math.log(self.images_per_second / other.images_per_second)
        if abs(gap) <= critical_value(rows, self.stretches + other.stretches - 2) * math.sqrt(variance):
            return "tied"
        return "faster" if gap > 0 else "slower"


def _stretches(run: RunSummary) -> list[float]:
    """The speed in each part of the run since its last start. The first record includes warming up."""
    start = max(run.result["resumed_at_steps"][-1:], default=0)
    records = [
        (record["step"], speed)
        for record in run.records
        if record["kind"] == "step" and record["step"] > start
        if (speed := record["metrics"].get("images_per_second"))
    ]
    if len(records) < 3:
        return [run.result["images_per_second"] or 0]
    ends, speeds = np.array(records).T
    steps = np.diff(ends)
    speeds = speeds[1:]
    parts = np.array_split(np.arange(len(steps)), min(_STRETCHES, len(steps)))
    return [float(steps[part].sum() / (steps[part] / speeds[part]).sum()) for part in parts]
