"""Letting submitit queue a job again, once the job has saved.

It does so in its handler for SIGUSR2, which we replace while we train.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ddp_suite.runs.logs import log

_WARNING_SECONDS = 40  # Slurm may begin a pre-emption with SIGTERM, and sends warnings only every 30 s.
Heard = Callable[[], set[int]]


@contextmanager
def hearing_signals() -> Iterator[Heard]:
    """Gives the signals that have come so far, whichever handler got them."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    numbers = set[int]()

    def heard() -> set[int]:
        with suppress(BlockingIOError):
            numbers.update(os.read(reader, 2**16))
        return numbers

    try:
        yield heard
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(reader)
        os.close(writer)


def requeue_if_preempted(heard: Heard) -> None:
    """On rank 0 submitit's handler ends the process, or raises if the job has used up its time-outs."""
    try:
        if signal.SIGUSR2 in heard():
            signal.raise_signal(signal.SIGUSR2)
        elif signal.SIGTERM in heard() and "SLURM_JOB_ID" in os.environ:
            time.sleep(_WARNING_SECONDS)
    except Exception as error:
        log.warning("%s", error)
