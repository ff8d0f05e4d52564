"""What one process keeps from job to job: its placement, the rendezvous, and MLflow's sender."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ddp_suite.jobs.failures import FailureGuard
from ddp_suite.launch.local import exit_now
from ddp_suite.launch.placement import Placement, detect
from ddp_suite.launch.watchdog import Watchdog
from ddp_suite.runs.outcome import Outcome
from ddp_suite.tracking.background import BackgroundSender

if TYPE_CHECKING:
    from ddp_suite.launch.rendezvous import Rendezvous


class Process:
    def __init__(self, is_ours: bool = True, sender: BackgroundSender | None = None) -> None:
        """`is_ours` is false in the user's own script, which a failure must not end."""
        self.is_ours = is_ours
        self.sender = sender or BackgroundSender()
        self.rendezvous: Rendezvous | None = None
        self.guard = FailureGuard(None, self.exit if is_ours else None)
        self.watchdog = Watchdog()
        self.outcome_file: Path | None = None
        """For a parent that has started it through mpiexec, and so learns only an exit status."""

    @cached_property
    def placement(self) -> Placement:
        return detect() or Placement()

    def for_own_rank(self, placement: Placement) -> "Process":
        """What a rank that this process forks will keep."""
        child = Process(sender=self.sender)
        child.placement = replace(placement, is_forked=True)
        return child

    def meet(
        self, init_method: str, timeout: float, parents: "socket.socket | Rendezvous | None" = None
    ) -> None:
        """Ranks meet once, however many jobs they run."""
        from ddp_suite.launch.rendezvous import Rendezvous  # It needs torch, which `--help` does not.

        if self.placement.world_size > 1 and not self.rendezvous:
            self.rendezvous = Rendezvous(self.placement, init_method, timeout, parents)
            self.placement = self.rendezvous.placement
            self.guard = FailureGuard(self.rendezvous, self.exit if self.is_ours else None)

    @contextmanager
    def watched(self, timeout: float) -> Iterator[None]:
        with (
            self.rendezvous.without_timeout() if self.rendezvous else nullcontext(),
            self.guard.ending_hangs() as end,
            self.watchdog.watching(timeout, self.rendezvous, end),
        ):
            yield

    def leave(self, outcome: Outcome) -> None:
        if self.outcome_file:
            with suppress(OSError):
                self.outcome_file.write_text(outcome.to_json())

    def exit(self, outcome: Outcome) -> None:
        self.leave(outcome)
        self.sender.finish()
        exit_now(outcome)

    def close(self) -> None:
        """After a failure our own process exits outright, because a broken process group cannot be left."""
        if self.guard.failure and self.is_ours:
            self.exit(self.guard.failure)
        self.sender.finish()
        if self.rendezvous:
            self.rendezvous.leave(together=not self.guard.failure)
