"""Calling a task function under Hydra, so that `hydra.job.*`, its callbacks and its plugins all apply."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, read_write

from ddp_suite.errors import JobError
from ddp_suite.jobs.config.composing import initialised_hydra
from ddp_suite.jobs.config.search_path import CONF

Task = Callable[[DictConfig], Any]


class _Escape(BaseException):
    """Carries an error past Hydra, which would add words of its own and finish the sweep first."""


@contextmanager
def _with_errors_unchanged(task: Task) -> Iterator[Task]:
    def escaping(composed: DictConfig) -> Any:
        try:
            return task(composed)
        except JobError as error:
            if HydraConfig.get().launcher._target_.endswith("BasicLauncher"):
                raise _Escape(error) from None
            raise

    try:
        yield escaping
    except _Escape as escape:
        raise escape.args[0] from None


def run_once(composed: DictConfig, folder: Path, task: Task) -> Any:
    """A single run of a config that is composed already. `hydra.main` would compose it twice more."""
    with read_write(composed.hydra):
        composed.hydra.mode, composed.hydra.run.dir = RunMode.RUN, str(folder)
    callbacks = Callbacks(composed)
    with initialised_hydra(), _with_errors_unchanged(task) as guarded:
        context = HydraContext(GlobalHydra.instance().config_loader(), callbacks)
        callbacks.on_run_start(composed, config_name="config")
        ended = run_job(guarded, composed, "hydra.run.dir", None, context)
        callbacks.on_run_end(composed, config_name="config", job_return=ended)
    return ended.return_value


def run_main(arguments: list[str], task: Task) -> None:
    """`hydra.main` on this command line."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Or Hydra prints errors its own way, and exits.
    typed, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        with _with_errors_unchanged(task) as guarded:
            hydra.main(str(CONF), "config", version_base="1.3")(guarded)()
    finally:
        sys.argv = typed
