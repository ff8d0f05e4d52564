"""The owner of a run's checkpoints: when one is due, writing it, and finding the one to go on from."""

import copy
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from ddp_suite.backends.runtime import Runtime
from ddp_suite.backends.transfers import on_host
from ddp_suite.errors import UserError
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log
from ddp_suite.training.checkpoint import Checkpoint, DamagedFile, load_checkpoint, save_checkpoint
from ddp_suite.training.settings import TrainerSettings

_REPLACED_OFTEN = {"best", "last"}


class Checkpointer:
    """On a GPU it writes while the training goes on. On a CPU a thread would only take the step's cores.

    If the disk is slower than the epochs, a newer checkpoint takes the place of one that still waits.
    """

    def __init__(
        self, folder: RunFolder, settings: TrainerSettings, runtime: Runtime, resumed_step: int | None
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._runtime = runtime
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._lock = threading.Lock()
        self._waiting: dict[str, Checkpoint] = {}
        self._writes: list[Future[None]] = []
        self._has_failed = False
        self._saved_at = time.monotonic()
        self.saved_step = resumed_step
        """Of the latest last.pt, which may still be on its way. Every rank knows it."""
        self.written_step = resumed_step
        """Of the last.pt that is on the disk."""

    def is_due(self, step: int) -> bool:
        every = self._settings.checkpoint_every_steps
        return every is not None and step % every == 0

    def is_overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self._settings.checkpoint_every_minutes or math.inf
        return time.monotonic() - self._saved_at > 60 * minutes

    def note_saved(self, step: int) -> None:
        """Every rank calls this when rank 0 has saved last.pt."""
        self._saved_at = time.monotonic()
        self.saved_step = step

    def save(self, name: str, checkpoint: Checkpoint) -> None:
        """Only rank 0 calls this."""
        if not self._runtime.is_accelerator:
            with self._runtime.watchdog.during(f"saving {name}.pt"):
                self._write(name, checkpoint)
            return
        if name not in _REPLACED_OFTEN:  # Or they could pile up in memory.
            self.wait()
        snapshot = _snapshot(checkpoint)
        with self._lock:
            self._waiting[name] = snapshot
        self._writes.append(self._thread.submit(self._write_waiting))
        if name == "last" and self.written_step is None:  # result.json must know that the run has one.
            self.wait()

    def load_best(self) -> Checkpoint:
        """Empty if there is none, and on every rank but 0."""
        path = self._folder.checkpoint("best")
        if not (self._runtime.world.is_leader and path.exists()):
            return Checkpoint()
        with self._runtime.watchdog.during("reading best.pt"):
            return load_checkpoint(path)

    def check(self) -> None:
        """Raises if a write has failed."""
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()

    def wait(self) -> None:
        while self._writes:
            with self._runtime.watchdog.during("saving a checkpoint"):
                self._writes.pop(0).result()

    def _write_waiting(self) -> None:
        """last.pt goes last, and not after a failure: a run that resumes from it counts on its best.pt."""
        with self._lock:
            waiting = self._waiting
            self._waiting = {}
        if not self._has_failed:
            self._has_failed = True
            for name in sorted(waiting, key=lambda name: name == "last"):
                self._write(name, waiting.pop(name))
            self._has_failed = False

    def _write(self, name: str, checkpoint: Checkpoint) -> None:
        if "training" not in checkpoint:
            save_checkpoint(self._folder.checkpoint(name), checkpoint)
            return
        self._folder.sync_records()  # The checkpoint counts on them.
        save_checkpoint(self._folder.checkpoint(name), checkpoint, self._folder.checkpoint("previous"))
        self.written_step = checkpoint["step"]


def _snapshot(checkpoint: Checkpoint) -> Checkpoint:
    tensors = list(_tensors_in(checkpoint))
    return copy.deepcopy(checkpoint, dict(zip(map(id, tensors), on_host(tensors), strict=True)))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(inner)


def newest(folder: RunFolder, data_fingerprint: str) -> tuple[Checkpoint, str | None]:
    """The newest that is whole, and what is wrong with last.pt if that is not it."""
    paths = folder.resumable_checkpoints()
    last = folder.checkpoint("last")
    faults = [] if last in paths else [f"{last} is gone."]
    for path in paths:
        try:
            checkpoint = load_checkpoint(path)
        except DamagedFile as error:
            faults.append(str(error))
            continue
        if "training" not in checkpoint or checkpoint["data_fingerprint"] != data_fingerprint:
            raise UserError(
                f"{path} is not this run's last checkpoint. Start a new run from it with weights=FILE."
            )
        return checkpoint, next(iter(faults), None)
    raise UserError(f"{' '.join(faults)} There is no other checkpoint to resume from.")


def set_damaged_aside(folder: RunFolder, damage: str) -> None:
    """Or the next save would keep that last.pt in place of the whole one."""
    log.warning("%s Going on from previous.pt.", damage)
    last = folder.checkpoint("last")
    if last.exists():
        last.replace(last.with_suffix(".damaged"))
