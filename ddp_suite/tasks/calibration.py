"""Temperature scaling (Guo et al. 2017): one number that makes a softmax's confidence mean what it says."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddp_suite.data.randomness import Indices

_MOST_VALUES = 2**21  # Plenty for one number, and it is fitted in every epoch.
_FEWEST_IMAGES = 2000
_VALUES_AT_ONCE = 2**18
_BOUNDS = (math.log(0.01), math.log(100))


def _logits(probabilities: Tensor) -> NDArray[np.float64]:
    """The largest is 0. NumPy's sums do not vary with torch's threads."""
    logits = np.log(probabilities.numpy().astype(np.float64).clip(min=1e-45))
    return np.asarray(logits - logits.max(axis=1, keepdims=True))


def calibration_samples(images: int, classes: int) -> Indices:
    """Those that the temperature is fitted to."""
    count = min(images, max(_FEWEST_IMAGES, _MOST_VALUES // classes))
    return np.linspace(0, images - 1, count).round().astype(np.int64)


def fit_temperature(probabilities: Tensor, targets: Tensor) -> float:
    """For the least cross-entropy. As Platt did, it counts one more hit and one more miss.

    Otherwise a small split with no mistake would make every later prediction certain.
    """
    from scipy.optimize import minimize_scalar

    images, classes = probabilities.shape
    samples = torch.from_numpy(calibration_samples(images, classes))
    count = len(samples)
    parts = samples.split(max(1, _VALUES_AT_ONCE // classes))
    of_labels = of_runners_up = 0.0
    for part in parts:
        logits = _logits(probabilities[part])
        of_labels += logits[np.arange(len(part)), targets[part].numpy()].sum()
        of_runners_up += np.partition(logits, -2, axis=1)[:, -2].sum()
    target = (of_labels + of_runners_up / count) / (count + 2)

    def cross_entropy(log_temperature: float) -> float:
        sharpness = math.exp(-log_temperature)
        totals = (np.exp(sharpness * _logits(probabilities[part])).sum(axis=1) for part in parts)
        return math.fsum(np.log(own).sum() for own in totals) / count - sharpness * target

    found = minimize_scalar(cross_entropy, bounds=_BOUNDS, method="bounded", options={"xatol": 1e-3})
    return float(f"{math.exp(found.x):.3g}")


def tempered_confidence(probabilities: Tensor, temperature: float) -> Tensor:
    parts = probabilities.split(max(1, _VALUES_AT_ONCE // probabilities.shape[1]))
    tops = [1 / np.exp(_logits(part) / temperature).sum(axis=1) for part in parts]
    return torch.from_numpy(np.concatenate(tops).astype(np.float32))
