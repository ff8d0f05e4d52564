"""A comparison as a table and as summary.csv."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.rows import Row
from ddp_suite.runs.files import write_csv
from ddp_suite.runs.folder import RunFolder

_CSV_VERDICT = (
    *("row", "verdict", "difference", "difference_low", "difference_high"),
    *("images_per_second_spread", "speed_verdict"),
)


def _cell(value: float | None, spread: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value) + ("" if spread is None else f" ± {show(spread)}")


def figure_columns(comparison: Comparison) -> dict[str, list[str]]:
    """By header, each row's cell. A column with nothing in it is left out."""
    rows = comparison.rows
    show = comparison.show
    whole = "{:,.0f}".format

    def scores(split: str) -> dict[str, list[str]]:
        figure = f"{split}_{comparison.metric}"
        header = f"{split} {comparison.metric} {comparison.unit}"
        return {header.strip(): [_cell(row.mean(figure), row.spread(figure), show) for row in rows]}

    columns: dict[str, list[str]] = {
        "runs": [str(len(row.counted)) for row in rows],
        **scores(comparison.split),
        "verdict": [(verdict.word or "-") if len(rows) > 1 else "-" for verdict in comparison.verdicts],
        "difference (95% interval)": [
            "{} ({} to {})".format(
                *(show(value, "+") for value in (verdict.difference or 0, *verdict.interval))
            )
            if verdict.interval and verdict.half_width
            else "-"
            for verdict in comparison.verdicts
        ],
        "when dropped": [_when_dropped(comparison, row) for row in rows],
        **scores("val"),
        **scores("test"),
        "images/s": [_cell(s.images_per_second, s.spread, whole) if s else "-" for s in comparison.speeds],
        "speed": [comparison.speed_verdict(index) or "-" for index in range(len(rows))],
        **_time_to_common_score(comparison),
        "seconds to best": [_cell(row.mean("seconds_to_best"), None, "{:,.1f}".format) for row in rows],
        "parameters": [_cell(row.mean("parameters"), None, whole) for row in rows],
        "status": [row.status for row in rows],
    }
    return {header: cells for header, cells in columns.items() if set(cells) != {"-"}}


def _time_to_common_score(comparison: Comparison) -> dict[str, list[str]]:
    """Unlike images a second, this shows a recipe that needs fewer steps."""
    if comparison.common_score is None:
        return {}
    rows = (row.scored(comparison.figure) for row in comparison.rows)
    times = ([comparison.seconds_to_common_score(run) or 0 for run in runs] for runs in rows)
    header = f"seconds to {comparison.show(comparison.common_score)}{comparison.unit}"
    return {header: [f"{statistics.fmean(own):,.1f}" if own else "-" for own in times]}


def _when_dropped(comparison: Comparison, row: Row) -> str:
    if row.mean(comparison.figure) is not None or not (scores := row.paused_scores(comparison.metric)):
        return "-"
    return f"{comparison.show(scores[max(scores)])} (at {max(scores):.0%})"


def ranking(comparison: Comparison) -> list[list[str]]:
    """A header, then the rows, best first."""
    columns = figure_columns(comparison)
    return [
        ["#", *comparison.rows[0].settings, *columns],
        *(
            [str(number), *row.settings.values(), *cells]
            for number, (row, *cells) in enumerate(zip(comparison.rows, *columns.values(), strict=True), 1)
        ),
    ]


def write_summary(comparison: Comparison, path: Path) -> None:
    """A line per run, best first, each with the verdict on its row."""
    judged: dict[RunFolder, list[Any]] = {}
    for index, (row, verdict) in enumerate(zip(comparison.rows, comparison.verdicts, strict=True)):
        speed = comparison.speeds[index]
        cells: list[Any] = [index + 1, verdict.word, verdict.difference, *(verdict.interval or (None, None))]
        cells += [speed and speed.spread, comparison.speed_verdict(index)]
        unscored = [index + 1] + [None] * (len(cells) - 1)
        judged |= {run.folder: unscored for run in row.runs}
        judged |= {run.folder: cells for run in row.scored(comparison.figure)}
    runs = sorted(comparison.runs, key=lambda run: comparison.rank(run.figures.get(comparison.figure)))
    scores = [f"{split}_{name}" for split in ("val", "test") for name in (comparison.main_metric, "loss")]
    first = dict.fromkeys([*scores, "images_per_second", "seconds_to_best", "parameters"])
    others = dict.fromkeys(name for run in runs for name in run.figures if name not in first)
    lines = (
        [
            place,
            *(run.settings.get(key) for key in comparison.keys),
            *map(run.figures.get, first),
            *(run.result["status"], run.result["world_size"], str(run.folder.path)),
            *judged[run.folder],
            *map(run.figures.get, others),
            *(comparison.common_score, comparison.seconds_to_common_score(run)),
        ]
        for place, run in enumerate(runs, 1)
    )
    header = ["rank", *comparison.keys, *first, "status", "world_size", "folder"]
    write_csv(path, [[*header, *_CSV_VERDICT, *others, "common_score", "seconds_to_common_score"], *lines])
