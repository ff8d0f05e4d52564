"""The plots that compare runs. A row of the table has one number and one colour in all of them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.figures import drawing, shorten
from ddp_suite.reports.rows import Row
from ddp_suite.reports.scores import is_percentage
from ddp_suite.reports.speed import Speed
from ddp_suite.runs.records import series

MOST_ROWS = 10  # As many as there are colours that can be told apart.
_MOST_CURVES_A_ROW = 10
_MOST_PARAMETERS = 9
_FEWEST_SEARCHED_ROWS = 4
_LONGEST_LABEL = 60  # Two fit side by side in a legend.
_GREY = "#b8bec4"
_Line = tuple[str, str, Row]
"""Label, colour and runs."""


def draw_charts(comparison: Comparison, folder: Path) -> dict[str, Path]:
    """Each chart's title and file. A chart that would be empty is left out."""
    rows = [
        (shorten(f"#{place} {_without_groups(row)}", _LONGEST_LABEL), f"C{place - 1}", row)
        for place, row in enumerate(comparison.rows[:MOST_ROWS], 1)
    ]
    score = comparison.figure
    charts = {}

    def add(title: str, name: str, height: float, draw: Callable[[Figure], None]) -> None:
        charts[title] = folder / f"{name}.png"
        with drawing(charts[title], 11, height) as figure:
            draw(figure)

    legend = 0.12 * len(rows)
    if any(verdict.half_width for verdict in comparison.verdicts[:MOST_ROWS]):
        judged = [line for line in rows if line[2].values(score)]
        height = 1 + 0.3 * len(judged)
        add(
            "Difference from the first row",
            "differences",
            height,
            lambda f: _differences(f, judged, comparison),
        )
    if any(run.was_paused for run in comparison.runs):
        add("Where each setting stopped", "halving", 4 + legend, lambda f: _halving(f, rows, comparison))
    if keys := _searched_keys(comparison):
        title = "The score against each parameter"
        add(title, "parameters", 3.4 * math.ceil(len(keys) / 3), lambda f: _parameters(f, keys, comparison))
    if curves := [line for line in rows if any(series(r.records, "train_loss")[0] for r in line[2].runs)]:
        add("Curves by epoch", "by_epoch", 3.8 + legend, lambda f: _curves(f, curves, score, "epoch"))
        add("Curves by wall time", "by_time", 3.8 + legend, lambda f: _curves(f, curves, score, "elapsed"))
    if scored := [line for line in rows if line[2].values(score) and line[2].mean("images_per_second")]:
        title = f"Speed against {comparison.metric}"
        add(title, "speed_accuracy", 4 + legend, lambda f: _trade_off(f, scored, score))
    if timed := [line for line in rows if any(run.result["seconds"]["compute"] for run in line[2].runs)]:
        add("Where the time went", "time", 1.4 + 0.35 * len(timed), lambda f: _time(f, timed))
    if lines := _speed_by_ranks(comparison):
        add("Scaling by rank count", "scaling", 4.2, lambda f: _scaling(f, lines))
    return charts


def _without_groups(row: Row) -> str:
    """`lr=0.1` for `optimizer.lr=0.1`, unless that would make two keys alike."""
    names = [key.partition(".")[2] or key for key in row.settings]
    label = row.label
    for key, name in zip(row.settings, names, strict=True):
        label = label.replace(f"{key}=", f"{name}=") if names.count(name) == 1 else label
    return label


def _legend(figure: Figure, rows: list[_Line]) -> None:
    handles = [Line2D([], [], color=colour, marker="o", label=label) for label, colour, _ in rows]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)


def _differences(figure: Figure, rows: list[_Line], comparison: Comparison) -> None:
    axes = figure.subplots()
    scale = 100 if comparison.unit else 1
    for place, ((_, colour, _), verdict) in enumerate(zip(rows, comparison.verdicts, strict=False)):
        if verdict.word and (place == 0 or verdict.interval):
            middle = scale * (verdict.difference or 0)
            arms = (
                [[abs(scale * end - middle)] for end in verdict.interval or ()]
                if verdict.half_width
                else None
            )
            axes.errorbar(middle, place, xerr=arms, fmt="o", color=colour, capsize=4)
    axes.axvspan(-scale * comparison.margin, scale * comparison.margin, color="#eaf5ec", zorder=-1)
    axes.axvline(0, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), [label for label, *_ in rows])
    unit = ", in points" if comparison.unit else ""
    less = f"{comparison.split} {comparison.metric} less the first row's{unit}"
    figure.supxlabel(f"{less}, with its 95% interval. The margin is green.", fontsize="medium")
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def _colour(place: int) -> str:
    return f"C{place}" if place < MOST_ROWS else _GREY


def _score_axis(axes: Axes, comparison: Comparison) -> None:
    axes.set(ylabel=comparison.figure.replace("_", " "))
    if comparison.unit:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _halving(figure: Figure, rows: list[_Line], comparison: Comparison) -> None:
    axes = figure.subplots()
    shares = {1.0}
    for place, row in reversed(list(enumerate(comparison.rows))):
        scores = row.paused_scores(comparison.metric)
        if (final := row.mean(comparison.figure)) is not None:
            scores[1] = final
        shares.update(scores)
        axes.plot(list(scores), list(scores.values()), color=_colour(place), marker="o", markersize=4)
        if scores and final is None:
            axes.plot(*max(scores.items()), color=_colour(place), marker="x", markersize=10)
    axes.set(xscale="log", xlabel="share of the training steps (a cross: dropped there)")
    axes.set_xticks(sorted(shares), [f"{share:.0%}" for share in sorted(shares)])
    axes.minorticks_off()
    _score_axis(axes, comparison)
    _legend(figure, rows)


def _searched_keys(comparison: Comparison) -> list[str]:
    """None if the table shows as much at a glance."""
    rows = comparison.rows
    keys = [key for key in rows[0].settings if len({row.settings[key] for row in rows}) > 1]
    return keys[:_MOST_PARAMETERS] if len(rows) >= _FEWEST_SEARCHED_ROWS else []


def _parameters(figure: Figure, keys: list[str], comparison: Comparison) -> None:
    panels = figure.subplots(math.ceil(len(keys) / 3), min(len(keys), 3), sharey=True, squeeze=False).ravel()
    for axes, key in zip(panels, keys, strict=False):
        values = _positions(axes, [row.settings[key] for row in comparison.rows])
        for place, row in reversed(list(enumerate(comparison.rows))):
            if (final := row.mean(comparison.figure)) is not None:
                axes.plot(values[place], final, "o", color=_colour(place))
            elif scores := row.paused_scores(comparison.metric):
                axes.plot(values[place], scores[max(scores)], "x", color=_colour(place))
        axes.set(xlabel=shorten(key, 40))
    for axes in panels[::3]:
        _score_axis(axes, comparison)
    for axes in panels[len(keys) :]:
        axes.remove()


def _positions(axes: Axes, values: list[str]) -> list[float]:
    """Numbers stand for themselves, on a log scale if they span decades. Other values are counted."""
    with suppress(ValueError):
        numbers = list(map(float, values))
        if all(map(math.isfinite, numbers)):
            if 0 < 20 * min(numbers) < max(numbers):
                axes.set(xscale="log")
                axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
                axes.xaxis.set_minor_formatter(NullFormatter())
            return numbers
    names = sorted(set(values))
    axes.set_xticks(range(len(names)), [shorten(name, 20) for name in names], rotation=30, ha="right")
    axes.margins(x=0.2)
    return list(map(names.index, values))


def line_widths(curves: list[tuple[list[float], list[float]]]) -> list[float]:
    """A curve is wider for each later one that lies on it, so that it shows around them."""
    values = [value for _, own in curves for value in own]
    near = 0.01 * np.ptp(values or [0])
    hidden = [
        sum(
            len(x) == len(later_x) and np.allclose(x, later_x, 0.01) and np.allclose(y, later_y, 0, near)
            for later_x, later_y in curves[place + 1 :]
        )
        for place, (x, y) in enumerate(curves)
    ]
    return [1.3 + count * min(3, 12 / max([1, *hidden])) for count in hidden]


def _curves(figure: Figure, rows: list[_Line], score: str, against: Literal["epoch", "elapsed"]) -> None:
    panels = figure.subplots(1, 3)
    runs = [(colour, run) for _, colour, row in rows for run in row.runs[:_MOST_CURVES_A_ROW]]
    for axes, metric in zip(panels, ("train_loss", f"{score.partition('_')[0]}_loss", score), strict=True):
        curves = [series(run.records, metric, against) for _, run in runs]
        for (colour, _), curve, width in zip(runs, curves, line_widths(curves), strict=True):
            axes.plot(
                *curve, color=colour, linewidth=width, marker="o", markersize=width + 2, markeredgewidth=0
            )
        axes.set(xlabel="epoch" if against == "epoch" else "seconds", ylabel=metric.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        if metric.endswith("loss"):
            _ignore_runaways(axes, rows, metric)
    if is_percentage(score):
        panels[2].yaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, rows)


def _ignore_runaways(axes: Axes, rows: list[_Line], metric: str) -> None:
    """One exploding loss must not flatten all the others."""
    peaks = [
        max(values) for *_, row in rows for run in row.runs if (values := series(run.records, metric)[1])
    ]
    if peaks and max(peaks) > (limit := 5 * statistics.median_low(peaks)) > 0:
        axes.set_ylim(0, limit)


def _trade_off(figure: Figure, rows: list[_Line], score: str) -> None:
    axes = figure.subplots()
    for place, (label, colour, row) in enumerate(rows):
        point = row.mean("images_per_second") or 0, row.mean(score) or 0
        speed = Speed.of(row)
        axes.errorbar(*point, row.spread(score), speed.spread if speed else None, fmt="o", color=colour)
        above = 6 if place % 2 == 0 else -14  # Neighbours in the ranking often lie on one spot.
        axes.annotate(label.split()[0], point, xytext=(6, above), textcoords="offset points", color=colour)
    axes.set(xlabel="images per second", ylabel=score.replace("_", " "))
    axes.margins(0.1)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if is_percentage(score):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, rows)


def _time(figure: Figure, rows: list[_Line]) -> None:
    axes = figure.subplots()
    left = [0.0] * len(rows)
    shades = {"data": "#e9c46a", "compute": "#264653", "sync": "#e76f51", "validation, saving": "#c8c8c8"}
    for phase, shade in shades.items():
        widths = [
            statistics.fmean(
                run.result["seconds"].get(phase, run.result.get("elapsed", 0) - used) for run in row.runs
            )
            for (*_, row), used in zip(rows, left, strict=True)
        ]
        axes.barh(range(len(rows)), widths, left=left, color=shade, label=phase)
        left = [used + width for used, width in zip(left, widths, strict=True)]
    axes.set_yticks(range(len(rows)), [label for label, *_ in rows])
    axes.invert_yaxis()
    axes.set(xlabel="seconds")
    axes.grid(axis="y", visible=False)
    figure.legend(loc="outside lower center", ncols=4)


def _speed_by_ranks(comparison: Comparison) -> dict[str, dict[int, float]]:
    """For each set of settings that ran on several rank counts."""
    lines: dict[str, dict[int, float]] = defaultdict(dict)
    for row in comparison.rows:
        if speed := row.mean("images_per_second"):
            others = Row({k: v for k, v in row.settings.items() if k != "backend.nproc"}, row.runs)
            lines[others.label if others.settings else "measured"][row.runs[0].result["world_size"] or 0] = (
                speed
            )
    return dict([(label, line) for label, line in lines.items() if len(line) > 1][:MOST_ROWS])


def _scaling(figure: Figure, lines: dict[str, dict[int, float]]) -> None:
    axes = figure.subplots()
    for label, speeds in lines.items():
        ranks = sorted(speeds)
        (line,) = axes.plot(ranks, [speeds[count] for count in ranks], marker="o", label=shorten(label, 70))
        ideal = [speeds[ranks[0]] * count / ranks[0] for count in ranks]
        axes.plot(ranks, ideal, linestyle=":", color=line.get_color())
    axes.set(xlabel="ranks (dotted: linear scaling)", ylabel="images per second", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=2)
