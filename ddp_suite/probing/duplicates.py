"""Near duplicates: neighbours by their features, that also look alike as thumbnails.

Features alone cannot tell a copy from another picture of the same thing, at a threshold for all backbones.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddp_suite.data.feature_store import Features
from ddp_suite.data.randomness import Indices
from ddp_suite.data.statistics import spread_samples
from ddp_suite.probing.threads import Threads

THUMBNAIL_SIDE = 24
_NEIGHBOURS = 10
_LEAST_SIMILARITY = 0.95
_BLOCK = 2048


@dataclass(frozen=True)
class Pairs:
    """The most alike first."""

    images: Indices
    twins: Indices
    similarity: NDArray[np.float32]


def neighbours(
    features: Features, device: torch.device, threads: Threads, on_block: Callable[[], None]
) -> Indices:
    """Each image's nearest others, by the cosine of centred features. Time grows with the count's square."""
    count = min(_NEIGHBOURS, len(features) - 1)
    centre = torch.from_numpy(features[spread_samples(len(features), _BLOCK)].mean(axis=0)).to(device)
    starts = range(0, len(features), _BLOCK)

    def block(start: int) -> Tensor:
        values = torch.from_numpy(features[start : start + _BLOCK]).to(device)
        return torch.nn.functional.normalize(values - centre)

    def nearest(start: int) -> Tensor:
        own = block(start)
        cosines = []
        places = []
        for other in starts:
            on_block()
            products = own @ block(other).T
            if other == start:
                products.fill_diagonal_(-2)
            top = products.topk(min(count, products.shape[1]))
            cosines.append(top.values)
            places.append(top.indices + other)
        return torch.cat(places, dim=1).gather(1, torch.cat(cosines, dim=1).topk(count).indices).cpu()

    return torch.cat(list(threads.map(nearest, starts))).numpy()


def alike_pairs(nearest: Indices, thumbnails: Tensor) -> Pairs:
    """`thumbnails` are uint8, as images x channels x pixels.

    Similarity is 1 less the pair's squared difference over their variance. What all the images have in
    common, as aligned scans do, does not count as variance.
    """
    both = np.stack([np.repeat(np.arange(len(nearest)), nearest.shape[1]), nearest.ravel()], axis=1)
    both = np.unique(np.sort(both, axis=1), axis=0)
    typical = thumbnails[spread_samples(len(thumbnails), _BLOCK)].float().mean(dim=0)
    found = []
    for part in torch.from_numpy(both).split(_BLOCK):
        pairs = thumbnails[part].float()
        own, apart = (values.var(dim=3).mean(dim=2).sum(dim=1) for values in (pairs, pairs - typical))
        difference = (pairs[:, 0] - pairs[:, 1]).square().mean(dim=(1, 2))
        found.append(1 - difference / (torch.minimum(own, apart) + 1))
    similarity = torch.cat(found).numpy()
    order = np.argsort(-similarity, kind="stable")[: (similarity >= _LEAST_SIMILARITY).sum()]
    return Pairs(both[order, 0], both[order, 1], similarity[order])
