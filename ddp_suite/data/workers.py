"""Calling a function in DataLoader's worker processes.

torch would send tensors back through /dev/shm, which Docker keeps at 64 MB, and through a socket in TMPDIR,
whose path may be too long. Either loses a batch without an error. So they go through files in memory.
"""

import io
import itertools
import mmap
import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ddp_suite.errors import JobError
from ddp_suite.launch.memfd import memory_file
from ddp_suite.launch.signals import die_with_parent, handle_stop_signals

Item = TypeVar("Item")
Answer = TypeVar("Answer")
AHEAD = 2  # Calls in hand, for each worker.
_START_SECONDS = (5, 30, 300)  # For each attempt.


def map_in_workers(
    function: Callable[[Item], Answer], items: Iterable[Item], workers: int, pin_memory: bool = False
) -> Generator[Answer, None, None]:
    """In order. Items are pickled, and the function is not. With no workers, this process calls it."""
    if not workers:
        yield from map(function, items)
        return
    with ExitStack() as stack:
        # DataLoader hands out the next call just before it gives us an answer, so one more file is needed.
        files = [memory_file("batch") for _ in range(AHEAD * workers + 1)]
        for file in files:
            stack.callback(os.close, file)
        calls = zip(items, itertools.cycle(files))
        for seconds in _START_SECONDS:
            parcels = _start_workers(_Calls(function), calls, workers, pin_memory, seconds, stack)
            if parcels is not None:
                break
        else:
            raise JobError("The loader's workers did not start. Set loader.workers=0 to do without them.")
        try:
            for parcel in parcels:
                if isinstance(answer := parcel.open(), JobError):
                    raise answer
                yield answer
        finally:
            del parcels  # Stops the workers in good order.


def _start_workers(
    dataset: "_Calls", calls: Iterator[Any], count: int, pin_memory: bool, seconds: float, stack: ExitStack
) -> Iterator["_SharedBatch"] | None:
    """None, with no call taken, if one did not come to life in time.

    Before Python 3.12 a fork hangs at birth if a native thread was just entering the interpreter, as gloo's
    does after each collective.
    """
    is_alive = mmap.mmap(-1, count)
    deadline = time.monotonic() + seconds
    have_started = False

    def start(index: int) -> None:
        # A batch system signals every process, and the rank needs its workers until it has saved.
        die_with_parent()
        handle_stop_signals(signal.SIG_IGN)
        is_alive[index] = 1

    def calls_once_alive() -> Iterator[Any]:
        nonlocal have_started
        while not (have_started := all(is_alive[:])) and time.monotonic() < deadline:
            time.sleep(0.001)
        if have_started:
            yield from calls

    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=calls_once_alive(),
        collate_fn=lambda parcel: parcel,
        num_workers=count,
        prefetch_factor=AHEAD,
        pin_memory=pin_memory,
        worker_init_fn=start,
        multiprocessing_context="fork",
    )
    others = set(multiprocessing.active_children())
    time.sleep(0.02)  # Nearly always, gloo's thread has then left again.
    parcels = iter(loader)
    for worker in set(multiprocessing.active_children()) - others:
        stack.callback(worker.kill)  # One that is frozen would keep Python from exiting.
    return parcels if have_started else None


@dataclass(frozen=True)
class _SharedBatch:
    """An answer whose tensors lie, one after another, in a file that the worker shares with its parent."""

    pickled: bytes
    file: int
    opened: Any = None

    @classmethod
    def of(cls, answer: object, file: int) -> "_SharedBatch":
        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> object:
                if not isinstance(value, Tensor):
                    return None
                stream.write(_bytes_of(value.detach().contiguous()))
                return tuple(value.shape), value.dtype

        with open(file, "wb", closefd=False) as stream:
            stream.seek(0)
            Pickler(pickled := io.BytesIO()).dump(answer)
        return cls(pickled.getvalue(), file)

    def open(self, pins: bool = False) -> Any:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, kind: Any) -> Tensor:
                tensor = torch.empty(kind[0], dtype=kind[1], pin_memory=pins)
                stream.readinto(_bytes_of(tensor))
                return tensor

        if self.opened is not None:
            return self.opened
        with open(self.file, "rb", closefd=False) as stream:
            stream.seek(0)
            return Unpickler(io.BytesIO(self.pickled)).load()

    def pin_memory(self) -> "_SharedBatch":
        """DataLoader calls this in a thread of its own, so that the copy costs the step no time."""
        return replace(self, opened=self.open(pins=True))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class _Calls(Dataset[_SharedBatch]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, call: Any) -> _SharedBatch:
        item, file = call
        try:
            return _SharedBatch.of(self._function(item), file)
        except JobError as error:  # Returned, since torch would wrap it in a traceback.
            return _SharedBatch.of(error, file)
