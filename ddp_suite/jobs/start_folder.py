"""Where the command was typed, which `hydra.job.chdir` and a sweep's other processes must not lose."""

import os
from pathlib import Path

_VARIABLE = "DDP_SUITE_START_FOLDER"


def remember_start_folder() -> None:
    os.environ[_VARIABLE] = str(Path.cwd())


def start_folder() -> Path:
    return Path(os.environ.get(_VARIABLE) or Path.cwd())
