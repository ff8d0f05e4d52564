"""One self-contained HTML page that compares runs."""

import base64
from pathlib import Path

import jinja2

from ddp_suite.reports.charts import MOST_ROWS, draw_charts
from ddp_suite.reports.comparison import Comparison
from ddp_suite.runs.files import write_file


def write_report(comparison: Comparison, page: Path) -> None:
    """The charts are also left beside the page, as PNG files."""
    charts = draw_charts(comparison, page.parent)
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    header, *rows = comparison.table()
    shared = {
        key: value
        for key, value in comparison.runs[0].settings.items()
        if all(run.settings.get(key) == value for run in comparison.runs) and value != "None"
    }
    html = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        comparison=comparison,
        header=header,
        rows=rows,
        shared=shared,
        most_rows=MOST_ROWS,
        charts={title: base64.b64encode(file.read_bytes()).decode() for title, file in charts.items()},
    )
    write_file(page, html)
