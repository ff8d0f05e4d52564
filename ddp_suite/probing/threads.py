"""Using a rank's cores in a way that gives the same bits on any number of them."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from ddp_suite.backends.runtime import Runtime

T = TypeVar("T")
R = TypeVar("R")


class Threads:
    """Kernels split their sums by thread. So each piece of work gets one thread, and several run at once."""

    def __init__(self, pool: ThreadPoolExecutor | None = None, count: int = 1) -> None:
        self._pool = pool
        self._count = count

    def map(self, function: Callable[[T], R], pieces: Iterable[T]) -> Generator[R, None, None]:
        """In order, and only a few ahead."""
        if not self._pool:
            yield from map(function, pieces)
            return
        submitted = (self._pool.submit(function, piece) for piece in pieces)
        pending = collections.deque(itertools.islice(submitted, 2 * self._count))
        while pending:
            pending.extend(itertools.islice(submitted, 1))
            yield pending.popleft().result()


@contextmanager
def own_threads(runtime: Runtime) -> Iterator[Threads]:
    count = torch.get_num_threads()
    if runtime.is_accelerator or count == 1:
        yield Threads()
        return
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield Threads(pool, count)
    finally:
        torch.set_num_threads(count)
