"""`ddp-suite report`."""

from pathlib import Path

from ddp_suite.checking import checked_value
from ddp_suite.jobs.config.arguments import folders_and_settings
from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.conclusion import format_comparison
from ddp_suite.reports.page import write_report
from ddp_suite.runs import outputs
from ddp_suite.runs.folder import find_runs
from ddp_suite.runs.logs import log


def report(arguments: list[str]) -> int:
    paths, values = folders_and_settings(arguments, ("output", "metric", "overwrite"))
    runs = find_runs(paths)
    output = Path(values.get("output") or (paths[0] if len(paths) == 1 else "report")).expanduser()
    page = output if output.suffix == ".html" else output / "report.html"
    if not checked_value("overwrite", values.get("overwrite", False), bool):
        outputs.of_report(page).refuse_to_replace(outputs.OVERWRITE_OR_MOVE)
    comparison = Comparison(runs, values.get("metric"))
    write_report(comparison, page)
    log.info("%s\n\nReport: %s", format_comparison(comparison), page.absolute())
    return 0
