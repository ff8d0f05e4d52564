"""Randomness as a function of (seed, purpose, position), so that nothing has a state to save or replay.

Checkpoints resume into these numbers: changing a purpose or the hash changes every run.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_MASK = 2**64 - 1
# splitmix64
_GAMMA = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB


class Purpose(IntEnum):
    ORDER = 1
    SPLIT = 2
    SUBSET = 3
    GEOMETRY = 4
    TRANSFORMS = 5
    MIX = 6
    DROPOUT = 7
    WEIGHTS = 8
    DATASET = 9
    SOURCE = 10
    BALANCE = 11
    FLIP = 12


def key(*parts: int) -> int:
    state = 0
    for part in parts:
        state = (state + int(part) + _GAMMA) & _MASK
        state = ((state ^ (state >> 30)) * _FIRST) & _MASK
        state = ((state ^ (state >> 27)) * _SECOND) & _MASK
        state ^= state >> 31
    return state


def generator_seed(*parts: int) -> int:
    return key(*parts) >> 32  # torch's CPU generator ignores higher bits.


def seed_all(*parts: int) -> None:
    """The CPU generators of torch, NumPy and `random`. With one seed, they would draw alike."""
    torch.default_generator.manual_seed(generator_seed(*parts, 0))
    np.random.seed(generator_seed(*parts, 1))
    random.seed(key(*parts, 2))


@contextmanager
def keeping_random_state() -> Iterator[None]:
    of_torch = torch.get_rng_state()
    of_numpy = np.random.get_state()
    of_python = random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ (values >> np.uint64(30))) * np.uint64(_FIRST)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(_SECOND)
    return values ^ (values >> np.uint64(31))


def _hashes(state: int, counters: Indices) -> NDArray[np.uint64]:
    return mixed((counters.astype(np.uint64) + np.uint64(1)) * np.uint64(_GAMMA) + np.uint64(state))


def permutation(size: int, *parts: int) -> Indices:
    return np.argsort(_hashes(key(*parts), np.arange(size))).astype(np.int64)  # Hashes never tie.


@dataclass(frozen=True)
class Draws:
    """The random numbers of some samples in one epoch. A sample's do not depend on its company."""

    seed: int
    epoch: int
    samples: Indices
    repeats: Indices | None = None
    """How often each was drawn earlier in the epoch. A repeat gets other numbers."""

    def identities(self, samples: Indices) -> Indices:
        return samples if self.repeats is None else samples + (self.repeats << 34)

    def uniform(self, count: int) -> NDArray[np.float64]:
        """`count` numbers in [0, 1) for each sample."""
        counters = self.identities(self.samples)[:, None] * count + np.arange(count)
        return (_hashes(key(self.seed, Purpose.GEOMETRY, self.epoch), counters) >> np.uint64(11)) * 2.0**-53

    def alternating(self) -> NDArray[np.bool_]:
        """For each sample a coin that is tossed once, and turned over in every epoch."""
        tosses = _hashes(key(self.seed, Purpose.FLIP), self.identities(self.samples)) >> np.uint64(63)
        return np.asarray(tosses != self.epoch % 2)

    def generator_seeds(self) -> list[int]:
        return [
            generator_seed(self.seed, Purpose.TRANSFORMS, self.epoch, sample)
            for sample in self.identities(self.samples)
        ]
