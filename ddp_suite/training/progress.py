"""How far a run has come. It is the same on every rank, and is saved whole in `last.pt`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ddp_suite.runs.records import Record
from ddp_suite.training.meter import Meter


@dataclass
class Progress:
    step: int = 0
    epochs: int = 0
    """Those that are closed. Their records are in metrics.jsonl."""
    last_epoch: Record | None = None
    epoch_meter: Meter = field(default_factory=Meter)
    log_meter: Meter = field(default_factory=Meter)
    """Since the last step record."""
    learning_rates: dict[str, float] = field(default_factory=dict)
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
        meters: dict[str, Any] = {key: Meter(**state[key]) for key in ("epoch_meter", "log_meter")}
        return cls(**state | meters)
