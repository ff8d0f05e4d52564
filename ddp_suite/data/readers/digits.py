"""The 1,797 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, UCI)."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from ddp_suite.data.images import ArrayImages
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.source import STANDARD, Source
from ddp_suite.data.splits import hold_out


def digits() -> Source:
    """Scaled from 8 to 28 px. The same stratified fifth is always the test set."""
    # Importing scikit-learn takes longer than training on its digits.
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin, "scikit-learn is a required dependency"
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    small = torch.from_numpy(table[:, :-1] * (255 / 16)).view(-1, 1, 8, 8)
    scaled = functional.interpolate(small, size=28, mode="bilinear")
    pixels = (scaled + 1e-6).round().byte()  # No value is left on a tie, which hosts could round apart.
    train, test = hold_out(ArrayImages(pixels[:, 0], table[:, -1].tolist()), fraction=0.2, seed=0)
    preprocessing = Preprocessing(28, mean=(0.3,), std=(0.3,))
    return Source(
        [str(digit) for digit in range(10)], train, test=test, preprocessing=preprocessing, account=STANDARD
    )
