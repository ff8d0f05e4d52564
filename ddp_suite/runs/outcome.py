"""How a job ended. Every rank returns one, and `RunFolder.write_outcome` alone writes it down."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Literal

from ddp_suite.errors import JobError, UserError
from ddp_suite.runs.credentials import scrubbed
from ddp_suite.runs.records import Result

_SIGNALLED = 128  # As in a shell, plus the signal's number.


@dataclass(frozen=True)
class Outcome:
    status: Literal["finished", "paused", "interrupted", "diverged", "failed", "refused"] = "finished"
    error: str | None = None
    signal: int = 0
    """A request to stop. One that came too late to interrupt this job must still stop its sweep."""
    is_shown: bool = True
    """False if the ranks had no chance to tell the user what happened."""

    @classmethod
    def of_error(cls, error: JobError) -> "Outcome":
        return cls("refused" if isinstance(error, UserError) else "failed", str(error))

    @classmethod
    def of_exit_status(cls, status: int) -> "Outcome":
        """For a process that says no more."""
        if status > _SIGNALLED:
            return cls("interrupted", signal=status - _SIGNALLED)
        if status == UserError.exit_status:
            return cls("refused")
        return cls("failed" if status else "finished")

    @classmethod
    def of_all(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        """The job's, from its ranks'. A refusal or a stop explains why the others failed."""
        worst = max(outcomes, key=lambda outcome: outcome.exit_status)
        unshown = [outcome for outcome in outcomes if not outcome.is_shown]
        if unshown:
            worst = replace(worst, error=unshown[0].error, is_shown=False)
        return worst.with_signal(max(outcome.signal for outcome in outcomes))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Outcome":
        return cls(*json.loads(text))

    def to_json(self) -> str:
        """For another process, which may not know the secrets that the error could quote."""
        error = self.error and scrubbed(self.error)
        return json.dumps(astuple(replace(self, error=error)))

    def with_signal(self, signal: int) -> "Outcome":
        """Unless it has one."""
        return replace(self, signal=self.signal or signal)

    @property
    def is_finished(self) -> bool:
        """With all that it was asked to do, which may be to train until a pause."""
        return self.status in ("finished", "paused")

    @property
    def exit_status(self) -> int:
        if self.status == "interrupted":
            return _SIGNALLED + self.signal
        if self.is_finished:
            return 0
        return (UserError if self.status == "refused" else JobError).exit_status

    def as_error(self) -> JobError:
        return (UserError if self.status == "refused" else JobError)(self.error)

    def as_result(self) -> Result:
        status = "failed" if self.status == "refused" else self.status
        return {"status": status, "error": self.error, "signal": self.signal or None}


VANISHED = Outcome("failed", "The run's process ended without a word.")
