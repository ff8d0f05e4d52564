"""Which samples each step sees, and how a step is cut into micro-batches and dealt to ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ddp_suite.data.randomness import Indices, Purpose, permutation


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass sees. It has no samples if its rank has nothing to do in this round."""

    samples: Indices
    epoch: int = 0
    step: int = 0
    index: int = 0
    step_size: int = 0
    """The images in the whole step, on all ranks."""
    is_last: bool = True
    """Whether it is this rank's last of the step."""
    repeats: Indices | None = None
    scale: float = 1.0
    """Of its images' sides, under progressive resizing."""

    @property
    def is_empty(self) -> bool:
        return not len(self.samples)


@dataclass(frozen=True)
class Order:
    size: int
    batch_size: int
    seed: int
    strata: Indices | None = None
    """If given, every epoch draws equally often from each of these."""

    @property
    def steps_per_epoch(self) -> int:
        # BatchNorm cannot train on one image, so such a tail joins the step before.
        steps, tail = divmod(self.size, self.batch_size)
        return max(1, steps + 1 if tail > 1 else steps)

    def steps(self, start: int, stop: int) -> Iterator[tuple[int, int, Indices, Indices]]:
        """Each one's epoch, number, samples and repeats. The number is the whole position in the data."""
        shuffled = repeats = np.arange(0)
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if step == start or position == 0:
                shuffled, repeats = self._epoch(epoch)
            first = position * self.batch_size
            end = self.size if position == self.steps_per_epoch - 1 else first + self.batch_size
            yield epoch, step, shuffled[first:end], repeats[first:end]

    def _epoch(self, epoch: int) -> tuple[Indices, Indices]:
        """The samples, and which repeat each is. No image of a stratum repeats before all have been drawn."""
        shuffled = permutation(self.size, self.seed, Purpose.ORDER, epoch)
        if self.strata is None:
            return shuffled, np.broadcast_to(0, self.size)
        by_stratum = shuffled[np.argsort(self.strata[shuffled], kind="stable")]
        sizes = np.unique(self.strata, return_counts=True)[1]
        turn, place = np.divmod(permutation(self.size, self.seed, Purpose.BALANCE, epoch), len(sizes))
        stratum = (place + epoch * self.size) % len(sizes)  # The draws that are left over go round.
        repeats, within = np.divmod(turn, sizes[stratum])
        return by_stratum[(sizes.cumsum() - sizes)[stratum] + within], repeats

    def micro_batches(
        self, start: int, stop: int, per_step: int, rank: int, ranks: int
    ) -> Iterator[MicroBatch]:
        """This rank's micro-batches. They are dealt in turn, and every rank gets one in every round."""
        for epoch, step, samples, repeats in self.steps(start, stop):
            size = len(samples)
            count = max(1, min(per_step, size // 2))
            indices = range(rank, -(-count // ranks) * ranks, ranks)
            for index in indices:
                part = slice(index * size // count, (index + 1) * size // count)
                own_repeats = None if self.strata is None else repeats[part]
                yield MicroBatch(samples[part], epoch, step, index, size, index == indices[-1], own_repeats)


def evaluation_batches(size: int, batch_size: int, rank: int, ranks: int) -> list[MicroBatch]:
    """Each image once. The cuts ignore the rank count, since logits vary in the last bit with them."""
    starts = range(0, size, batch_size)[rank::ranks]
    return [MicroBatch(np.arange(start, min(start + batch_size, size))) for start in starts]
