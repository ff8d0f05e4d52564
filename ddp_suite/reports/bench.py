"""The tables and the plot of a benchmark."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from ddp_suite.reports.figures import drawing
from ddp_suite.runs.bench import Row
from ddp_suite.runs.logs import format_table

_COLUMNS = {
    "batch_size": ("batch", "d"),
    "images_per_second": ("images/s", ",.0f"),
    "speedup": ("speed-up", ".2f"),
    "efficiency": ("efficiency", ".0%"),
    "median_ms": ("median ms", ",.3f"),
    "p95_ms": ("p95 ms", ",.3f"),
    "epoch_seconds": ("epoch s", ",.2f"),
    "first_epoch_seconds": ("first epoch s", ",.2f"),
    "gb_per_second": ("GB/s", ".3f"),
    "bus_gb_per_second": ("bus GB/s", ".3f"),
    "step_ms": ("step ms", ",.2f"),
    "sync_ms": ("in sync ms", ",.2f"),
    "data_ms": ("in data ms", ",.2f"),
}


def format_tables(tables: dict[str, list[Row]]) -> str:
    def table(title: str, rows: list[Row]) -> str:
        keys = [key for key in rows[0] if key in _COLUMNS]
        cells = [[row["name"], *(format(row[key], _COLUMNS[key][1]) for key in keys)] for row in rows]
        return format_table([[title.replace("_", "-"), *(_COLUMNS[key][0] for key in keys)], *cells])

    return "\n\n".join(table(title, rows) for title, rows in tables.items())


def draw(tables: dict[str, list[Row]], path: Path) -> None:
    panels = [(panel, rows) for title, rows in tables.items() for panel in _PANELS[title]]
    with drawing(path, 6 * len(panels), 4) as figure:
        for axes, (panel, rows) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            panel(axes, rows)


def _lines(axes: Axes, rows: list[Row], across: str, keys: list[str], label: str = "") -> None:
    for key in keys:
        positions = [row[across] for row in rows]
        values = [row[key] for row in rows]
        axes.plot(positions, values, marker="o", label=label or _COLUMNS[key][0])


def _loader_speed(axes: Axes, rows: list[Row]) -> None:
    for loader in dict.fromkeys(row["loader"] for row in rows):
        own = [row for row in rows if row["loader"] == loader]
        _lines(axes, own, "workers", ["images_per_second"], loader)
    axes.set(xlabel="workers a rank", ylabel="images/s", xticks=[row["workers"] for row in rows], ylim=0)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.legend()


def _loader_latency(axes: Axes, rows: list[Row]) -> None:
    for loader in dict.fromkeys(row["loader"] for row in rows):
        best = max((row for row in rows if row["loader"] == loader), key=lambda row: row["images_per_second"])
        waits = [1000 * seconds for epoch in best["batch_seconds"][0] for seconds in epoch]
        axes.plot(waits, linewidth=0.8, label=best["name"])
    axes.set(xlabel="rank 0's batches, through all epochs", ylabel="wait, ms", yscale="log")
    _plain_log_labels(axes)
    axes.legend()


def _all_reduce(axes: Axes, rows: list[Row]) -> None:
    _lines(axes, rows, "bytes", ["median_ms", "p95_ms"])
    axes.set(xlabel="bytes", ylabel="all-reduce, ms", xscale="log", yscale="log")
    _plain_log_labels(axes)
    axes.legend()


def _plain_log_labels(axes: Axes) -> None:
    """The default ones are mathematical text, which our figures do not parse."""
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter("")


def _steps(axes: Axes, rows: list[Row]) -> None:
    names = [row["name"].replace(" sync.", "\nsync.") for row in rows]
    axes.barh(names, [row["step_ms"] for row in rows], label="the step")
    axes.barh(names, [row["sync_ms"] for row in rows], label="of it, in sync")
    axes.set(xlabel="ms")
    axes.invert_yaxis()
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def _scaling(axes: Axes, rows: list[Row]) -> None:
    ranks = [row["ranks"] for row in rows]
    _lines(axes, rows, "ranks", ["images_per_second"], "measured")
    axes.plot(
        ranks, [rows[0]["images_per_second"] * count for count in ranks], ":", color="grey", label="linear"
    )
    axes.set(xlabel="ranks", ylabel="images/s", xticks=ranks, ylim=0)
    axes.legend()


_PANELS = {
    "loader": (_loader_speed, _loader_latency),
    "all_reduce": (_all_reduce,),
    "steps": (_steps,),
    "scaling": (_scaling,),
}
