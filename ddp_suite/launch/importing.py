"""Importing torch and MLflow quickly."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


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


@atexit.register
def _unfreeze_for_triton() -> None:
    """Built with nanobind, as for torch 2.16, it ends by listing all that was not collected as leaked."""
    library = sys.modules.get("triton._C.libtriton")
    if library and any(type(value).__module__ == "nanobind" for value in vars(library).values()):
        gc.unfreeze()


def importing_mlflow() -> AbstractContextManager[None]:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # Or a dead server is tried for minutes.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return importing_for_good()
