"""The HTML templates beside this file. All that they are given is escaped."""

from pathlib import Path

import jinja2


def rendered(name: str, **values: object) -> str:
    source = Path(__file__).with_name(name).read_text(encoding="utf-8")
    html: str = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(values)
    return html
