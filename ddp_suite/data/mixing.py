"""Mixup and CutMix. Each image is paired with the one before it in its micro-batch, which is shuffled."""

import math

import numpy as np
from torch import Tensor

from ddp_suite.data.randomness import generator_seed


def mix(images: Tensor, mixup: float, cutmix: float, *position: int) -> tuple[Tensor, float]:
    """The mixed images, and the share that each keeps of itself. With both on, a coin picks one."""
    generator = np.random.RandomState(generator_seed(*position))  # Its stream never changes.
    cuts = cutmix > 0 and (mixup == 0 or generator.uniform() < 0.5)
    alpha = cutmix if cuts else mixup
    kept = float(generator.beta(alpha, alpha))
    partners = images.roll(1, dims=0)
    if not cuts:
        return images.mul_(kept).add_(partners.mul_(1 - kept)), kept
    spans = []
    for side in images.shape[2:]:
        centre = generator.randint(side)
        half = int(side * math.sqrt(1 - kept) / 2)
        spans.append(slice(max(centre - half, 0), min(centre + half, side)))
    patch = partners[:, :, spans[0], spans[1]]
    images[:, :, spans[0], spans[1]] = patch
    return images, 1 - patch.numel() / images.numel()
