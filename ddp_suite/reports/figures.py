"""What all plots share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ddp_suite.runs.files import write_file

_STYLE: Any = {
    "text.parse_math": False,  # A class or run name with dollar signs stays text.
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of that many inches, saved as a PNG at the end of the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), dpi=100, layout="constrained")
        yield figure
        content = io.BytesIO()
        figure.savefig(content, format="png")
    write_file(path, content.getbuffer())


def shorten(text: str, length: int) -> str:
    text = text.encode(errors="replace").decode()
    return text if len(text) <= length else f"{text[: length - 1]}…"
