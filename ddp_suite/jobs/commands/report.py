"""`ddp-suite report`."""

from pathlib import Path

from pydantic import NonNegativeFloat

from ddp_suite.checking import checked_value
from ddp_suite.jobs.config.arguments import folders_and_settings
from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.conclusion import answer, format_comparison
from ddp_suite.reports.page import write_report
from ddp_suite.reports.scores import check_margin
from ddp_suite.runs import outputs
from ddp_suite.runs.folder import find_runs
from ddp_suite.runs.logs import log
from ddp_suite.runs.sweep import SweepFolder


def report(arguments: list[str]) -> int:
    paths, values = folders_and_settings(arguments, ("output", "metric", "sweep.margin", "overwrite"))
    runs = find_runs(paths)
    output = Path(values.get("output") or (paths[0] if len(paths) == 1 else "report")).expanduser()
    page = output if output.suffix == ".html" else output / "report.html"
    if not checked_value("overwrite", values.get("overwrite", False), bool):
        outputs.of_report(page).refuse_to_replace(outputs.OVERWRITE_OR_MOVE)
    comparison = Comparison(runs, values.get("metric"), _margin(values.get("sweep.margin")))
    check_margin(comparison.margin, comparison.figure)
    sweep = SweepFolder(paths[0]).read() if len(paths) == 1 and paths[0].is_dir() else {}
    advice = sweep.get("advice", []) if sweep.get("verdict") == answer(comparison) else []
    write_report(comparison, page, advice)
    log.info("%s\n\nReport: %s", format_comparison(comparison, advice), page.absolute())
    return 0


def _margin(text: str | None) -> float | None:
    return None if text is None else float(checked_value("sweep.margin", text, NonNegativeFloat))
