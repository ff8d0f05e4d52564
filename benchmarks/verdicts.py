"""How often real runs of one setting are called different, and how often a worse setting is found.

python benchmarks/verdicts.py SWEEP_OF_SEEDS [SWEEP_OF_A_WORSE_SETTING]
"""

import random
import sys
from functools import cache
from pathlib import Path
from unittest import mock

from ddp_suite.reports.predictions import Predictions
from ddp_suite.reports.rows import Row, RunSummary
from ddp_suite.reports.scores import MARGIN
from ddp_suite.reports.speed import Speed
from ddp_suite.reports.verdicts import judge
from ddp_suite.runs.folder import find_runs

DRAWS = 300
FIGURE = "val_accuracy"


def ranked(*sets: list[RunSummary]) -> list[Row]:
    return sorted((Row({}, runs) for runs in sets), key=lambda row: -(row.mean(FIGURE) or 0))


def differ(rows: list[Row]) -> bool:
    return any(verdict.word == "worse" for verdict in judge(rows, FIGURE, MARGIN))


def differ_in_speed(rows: list[Row]) -> bool:
    first, other = map(Speed.of, rows)
    return bool(first and other and other.against(first, 2) in ("faster", "slower"))


def main(same: list[RunSummary], worse: list[RunSummary] | None = None) -> None:
    draw = random.Random(0).sample
    for seeds in (1, 2, 3, 5):
        pairs = [ranked(runs[:seeds], runs[seeds:]) for runs in (draw(same, 2 * seeds) for _ in range(DRAWS))]
        shares = {
            "scores differ": list(map(differ, pairs)),
            "speeds differ": list(map(differ_in_speed, pairs)),
        }
        if worse:
            shares["gap found"] = [
                differ(ranked(draw(same, seeds), draw(worse, seeds))) for _ in range(DRAWS)
            ]
        print(
            f"{seeds} a row: " + ", ".join(f"{name} {sum(own) / DRAWS:.1%}" for name, own in shares.items())
        )


if __name__ == "__main__":
    with mock.patch.object(Predictions, "read", cache(Predictions.read)):  # Each file once, not once a draw.
        main(*([RunSummary.read(run) for run in find_runs([Path(path)])] for path in sys.argv[1:]))
