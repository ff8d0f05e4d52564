"""Sums and a count, divided once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

_SCALE = 2**40


@dataclass(frozen=True)
class Meter:
    """Values are added as integers, so the total does not depend on who added them or in what order."""

    sums: dict[str, int] = field(default_factory=dict)
    count: int = 0

    @classmethod
    def of(cls, sums: Mapping[str, float], count: int) -> "Meter":
        return cls({name: round(value * _SCALE) for name, value in sums.items()}, count)

    def __add__(self, other: "Meter") -> "Meter":
        sums = {name: self.sums.get(name, 0) + other.sums.get(name, 0) for name in self.sums | other.sums}
        return Meter(sums, self.count + other.count)

    def mean(self, name: str) -> float:
        return self.sums.get(name, 0) / (_SCALE * self.count) if self.count else math.nan

    def means(self, prefix: str = "") -> dict[str, float]:
        return {prefix + name: self.mean(name) for name in self.sums}
