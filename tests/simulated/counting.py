"""Telling a test what the simulated GPU was asked to do."""

import json
from pathlib import Path

from ddp_suite.callbacks import Callback
from ddp_suite.training import heartbeat, stopwatch
from simulated.device import counts


class Counts(Callback):
    """Writes what rank 0 did from the end of each step to the end of the next."""

    def __init__(self):
        # Or a busy machine would count other steps. Set here, since all ranks must agree on it.
        heartbeat._SECONDS_BETWEEN_BEATS = stopwatch._STALL_SECONDS = 1e6

    def on_start(self, trainer):
        self._steps = []
        counts.clear()

    def on_step(self, trainer):
        self._steps.append(dict(counts))
        counts.clear()

    def on_end(self, trainer, result):
        Path("counts.json").write_text(json.dumps(self._steps))
