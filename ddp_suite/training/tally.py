"""Sums and counts, divided once."""

from dataclasses import dataclass

_SCALE = 2**40


@dataclass(frozen=True)
class Tally:
    """Losses are added as integers, so the total does not depend on who added them or in what order."""

    scaled_loss: int = 0
    correct: int = 0
    count: int = 0

    @classmethod
    def of(cls, loss_sum: float, correct: float, count: int) -> "Tally":
        return cls(round(loss_sum * _SCALE), round(correct), count)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.scaled_loss + other.scaled_loss, self.correct + other.correct, self.count + other.count
        )

    @property
    def loss(self) -> float:
        return self.scaled_loss / (_SCALE * self.count) if self.count else float("nan")

    @property
    def accuracy(self) -> float:
        return self.correct / self.count if self.count else float("nan")
