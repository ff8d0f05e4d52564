"""What a rank is handed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ddp_suite.runs.config import Config, model_name
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Result

OF_EACH_HOST = ("dataset.root", "loader", "weights", "checkpoint", "backend.threads", "backend.init_method")
"""The settings that a rank keeps as its own, when it takes the rest from rank 0."""


@dataclass(frozen=True)
class Job:
    config: Config
    folder: RunFolder
    command: str
    claim: Callable[["Job"], "Job"] | None = None
    """Rank 0's look at the folder, which refuses it or fills in the four fields below."""
    earlier: Result = field(default_factory=Result)
    """The result.json of the run that this job continues."""
    has_checkpoint: bool = False
    is_done: bool = False
    """The folder already holds this very run, finished."""
    restarts: int = 0
    """How often the run has gone on by itself."""
    will_restart: bool = False
    """Whether a fault now would be followed by another restart."""
    given: dict[str, Any] | None = None
    """By dotted key, the settings that all ranks must have been given alike. By default the whole config."""
    typed: frozenset[str] = frozenset()
    """The keys that the user has just set. One that can have no effect is refused, unless a run goes on."""
    name: str | None = None
    sweep_id: str | None = None
    started: float = field(default_factory=time.time)

    @property
    def key(self) -> str:
        """The same each time that this job is started, though a command's folder is named by the clock."""
        return str(self.folder.path) if self.config.get("from_code") else f"{self.command} {self.name}"

    def run_name(self, hardware: str = "") -> str:
        named = " ".join(str(part) for part in (self.config["mlflow"].get("run_name"), self.name) if part)
        return named or "-".join(
            filter(None, (model_name(self.config), self.config["choices"]["dataset"], hardware))
        )
