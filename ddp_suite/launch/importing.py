"""Importing torch and MLflow quickly."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_for_good() -> Iterator[None]:
    """What an import makes lives to the end, so the collector is kept from walking it now, or ever.

    That shortens start and exit, and keeps forked ranks from copying their parent's pages.
    """
    known = len(sys.modules)
    gc.disable()
    try:
        yield
        if len(sys.modules) > known:
            gc.freeze()
    finally:
        gc.enable()
