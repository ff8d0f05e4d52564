"""The classifier that MLflow serves: encoded images in, class names out.

A copy of this file travels with each logged model, with the modules that it imports. They import no others.
"""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import UnidentifiedImageError

from ddp_suite.data.decoding import BrokenImage, Member, decode
from ddp_suite.data.labels import as_text, decisions
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.errors import UserError

PROGRAM = "probabilities.pt2"
METADATA = "metadata.json"
_BATCH = 32


class Classifier:
    def __init__(self, folder: Path) -> None:
        known = {key: json.loads(text) for key, text in json.loads((folder / METADATA).read_text()).items()}
        self._classes = known["classes"]
        self._thresholds = known.get("thresholds")
        self._preprocessing = Preprocessing(**known["preprocessing"])
        self._program = torch.export.load(folder / PROGRAM).module()

    def predict(self, table: Any, params: dict[str, int] | None = None) -> Any:
        """From a DataFrame with a column `image`, of a file's bytes or their base64."""
        import pandas
        from mlflow import MlflowException

        if (runners_up := (params or {}).get("runners_up", 0)) < 0:
            raise MlflowException.invalid_parameter_value(f"runners_up must be at least 0, not {runners_up}.")
        images = list(table["image"])
        found = [np.empty((0, len(self._classes)), np.float32)]
        for start in range(0, len(images), _BATCH):
            pictures = [self._picture(row, images[row]) for row in range(len(images))[start : start + _BATCH]]
            with torch.no_grad():
                batch = self._preprocessing.normalise(self._preprocessing.fit(pictures))
                found.append(self._program(batch.contiguous()).numpy())
        probabilities = np.concatenate(found)
        ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, : 1 + runners_up]
        places = list(zip(ranked.T, np.take_along_axis(probabilities, ranked, axis=1).T, strict=True))
        if self._thresholds:
            places = [decisions(probabilities, np.array(self._thresholds, np.float32))]
        columns: dict[str, object] = {}
        for place, (labels, confidence) in enumerate(places, 1):
            suffix = f"_{place}" if place > 1 else ""
            columns[f"label{suffix}"] = as_text(labels, self._classes)
            columns[f"confidence{suffix}"] = confidence.astype(float)
        if self._thresholds and runners_up:  # Each class stands by itself, so all are given.
            columns |= {
                f"p_{name}": own
                for name, own in zip(self._classes, probabilities.T.astype(float), strict=True)
            }
        return pandas.DataFrame(columns)

    def _picture(self, row: int, image: bytes | str) -> torch.Tensor:
        from mlflow import MlflowException

        try:
            content = base64.b64decode(image) if isinstance(image, str) else bytes(image)
            return torch.from_numpy(decode(Member(f"image {row}", content), *self._preprocessing.decoding))
        except (UserError, ValueError, TypeError) as error:
            cause = error.__cause__ if isinstance(error, BrokenImage) else error
            cause_text = "it is no image file" if isinstance(cause, UnidentifiedImageError) else cause
            raise MlflowException.invalid_parameter_value(f"Cannot read image {row}: {cause_text}") from None


def _load_pyfunc(folder: str) -> Classifier:
    """MLflow calls it by this name."""
    return Classifier(Path(folder))
