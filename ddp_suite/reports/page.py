"""One self-contained HTML page that compares runs, or describes one."""

import base64
import csv
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ddp_suite.data.labels import as_text
from ddp_suite.reports.charts import MOST_ROWS, draw_charts
from ddp_suite.reports.classes import per_class, write_class_report
from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.conclusion import answer, notes
from ddp_suite.reports.predictions import Predictions
from ddp_suite.reports.rows import Row, RunSummary
from ddp_suite.reports.tables import figure_columns
from ddp_suite.reports.templates import rendered
from ddp_suite.runs import outputs
from ddp_suite.runs.files import read_csv, write_file
from ddp_suite.runs.logs import log
from ddp_suite.runs.sweep import Advice

_MOST_ROWS_BY_CLASS = 4
_MOST_CLASSES = 20
_MOST_MISTAKES = 16


def write_report(comparison: Comparison, page: Path, advice: Sequence[Advice] = ()) -> None:
    """The charts are also left beside the page, as PNG files."""
    with outputs.of_report(page).writing(), tempfile.TemporaryDirectory() as scratch:
        write_file(page, _render(comparison, advice, page.parent, Path(scratch)))


def _render(comparison: Comparison, advice: Sequence[Advice], folder: Path, scratch: Path) -> str:
    runs = comparison.runs
    pictures = draw_charts(comparison, folder)
    shared = {
        key: value
        for key, value in runs[0].settings.items()
        if all(run.settings.get(key) == value for run in runs) and value != "None"
    }
    own = _of_one_run(runs[0], scratch) if len(runs) == 1 else {}
    if len(runs) == 1:
        pictures.pop(f"Speed against {comparison.metric}", None)  # It would be one dot.
    pictures = own.pop("pictures", {}) | pictures
    return rendered(
        "report.html",
        comparison=comparison,
        answer=answer(comparison),
        advice=advice,
        notes=notes(comparison),
        columns=figure_columns(comparison),
        shared=shared,
        most_rows=MOST_ROWS,
        pictures={title: base64.b64encode(file.read_bytes()).decode() for title, file in pictures.items()},
        by_class=_f1_by_class(comparison),
        **own,
    )


def _f1_by_class(comparison: Comparison) -> dict[str, Any] | None:
    """The first row's, and how far the next rows with other weights are from it."""
    rivals = [i for i, verdict in enumerate(comparison.verdicts) if verdict.half_width and not verdict.twin]
    if not rivals:
        return None
    indices = [0, *rivals][:_MOST_ROWS_BY_CLASS]
    scores = {index: _mean_f1(comparison.rows[index], comparison) for index in indices}
    if (first := scores.pop(0)) is None:
        return None
    if not (gaps := {index + 1: f1 - first for index, f1 in scores.items() if f1 is not None}):
        return None
    classes = comparison.rows[0].scored(comparison.figure)[0].result["classes"]
    widest = np.argsort(-np.abs(list(gaps.values())).max(axis=0), kind="stable")[:_MOST_CLASSES]
    lines = [(classes[n], 100 * first[n], [100 * gap[n] for gap in gaps.values()]) for n in widest]
    return {"numbers": list(gaps), "lines": lines, "left_out": len(classes) - len(lines)}


def _mean_f1(row: Row, comparison: Comparison) -> Any:
    scores = []
    for run in row.scored(comparison.figure):
        if not (found := Predictions.read(run.folder, comparison.split)):
            return None
        scores.append([line[3] for line in per_class(run.result["classes"], found.true, found.labels)])
    return np.mean(scores, axis=0)


def _of_one_run(run: RunSummary, scratch: Path) -> dict[str, Any]:
    """Of the test split, or else val, as the run's own tables are."""
    if run.result["status"] != "finished":
        return {}
    split = "test" if run.result["test"] else "val"
    folder = run.folder.path
    classes = run.result["classes"]
    found = Predictions.read(run.folder, split)
    if (folder / "evaluation.json").exists():  # Its tables lie where the run's did, and may be of any images.
        folder = scratch
    tables = folder if _is_own(folder / "per_class.csv") else scratch
    if found and tables == scratch:
        write_class_report(scratch, split, classes, found.true, found.labels)
    files = {f"Confusion on {split}": tables / "confusion.png", "Mistakes": folder / "mistakes.png"}
    return {
        "split": split,
        "classes": _lowest_f1_first(tables / "per_class.csv"),
        "mistakes": _worst(found, classes) if found else [],
        "pictures": {title: file for title, file in files.items() if _is_own(file)},
    }


def _lowest_f1_first(file: Path) -> list[tuple[str, float, float, float, int]]:
    """Of the classes that occur."""
    try:
        cells = list(read_csv(file))[1:] if _is_own(file) else []
        lines = [(name, float(p), float(r), float(f1), int(count)) for name, p, r, f1, count in cells]
    except (ValueError, csv.Error) as error:
        log.warning("%s is damaged, and is left out: %s", file, error)
        return []
    return sorted((line for line in lines if line[4]), key=lambda line: line[3])


def _is_own(file: Path) -> bool:
    """A link in a folder from elsewhere must not put the reader's files into a page."""
    return file.is_file() and not file.is_symlink()


def _worst(found: Predictions, classes: list[str]) -> list[tuple[str, str, str, float]]:
    by_loss = np.argsort(-found.loss, kind="stable")
    worst = by_loss[~found.is_right[by_loss]][:_MOST_MISTAKES]
    true, said = (as_text(labels[worst], classes) for labels in (found.true, found.labels))
    return list(zip([found.images[n] for n in worst], true, said, found.confidence[worst], strict=True))
