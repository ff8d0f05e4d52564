"""How far a run has come. It is the same on every rank, and is saved whole in `last.pt`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ddp_suite.runs.folder import Record
from ddp_suite.training.tally import Tally


@dataclass
class Progress:
    step: int = 0
    epochs: list[Record] = field(default_factory=list)
    """The record of each closed epoch."""
    epoch_tally: Tally = field(default_factory=Tally)
    log_tally: Tally = field(default_factory=Tally)
    """Since the last step record."""
    learning_rate: float = 0.0
    """At the first step of the current epoch."""
    stopped_early: bool = False
    record_count: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """By phase, averaged over the ranks."""
    elapsed: float = 0.0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        tallies: dict[str, Any] = {name: Tally(**state[name]) for name in ("epoch_tally", "log_tally")}
        return cls(**state | tallies)
