"""What a rank is handed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ddp_suite.errors import UserError
from ddp_suite.runs.config import Config, model_name
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Result


class Start(Enum):
    """What a training job does with its folder."""

    NEW = auto()
    RESUME = auto()
    """Go on with the folder's run, if it has one."""
    RESTART = auto()
    """Go on after a fault."""


@dataclass(frozen=True)
class Job:
    config: Config
    folder: RunFolder
    command: str
    start: Start | None = None
    """None for a job that is no run, such as an evaluation."""
    refusal: str | None = None
    """Why it may not start. Only rank 0's counts, and all ranks hear of it, or they would wait."""
    begun_run: str | None = None
    """For a restart, the id of the run that the job is known to have begun."""
    earlier: Result = field(default_factory=Result)
    """The result.json of the run that it continues. `resuming.claim` fills in this and the next three."""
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
    pause_at: float | None = None
    """The share of its steps after which a halving sweep has it wait."""
    scores_test: bool = True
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


def refusal_of(check: Callable[[], object]) -> str | None:
    try:
        check()
    except UserError as error:
        return str(error)
    return None
