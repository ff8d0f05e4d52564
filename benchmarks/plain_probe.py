"""A linear probe as people write it: pooled features once, standardised, and scikit-learn's penalty by val.

python benchmarks/plain_probe.py ROOT NAME

ROOT has the class folders of train, val and test. NAME is timm's, or with a slash transformers'.
"""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def backbone(name: str) -> tuple[Callable[[Tensor], Tensor], Callable[[Any], Tensor]]:
    """With its transform."""
    if "/" in name:
        from transformers import AutoImageProcessor, AutoModel

        processor = AutoImageProcessor.from_pretrained(name)
        model = AutoModel.from_pretrained(name).eval()
        return (
            lambda images: model(images).pooler_output.flatten(1),
            lambda image: processor(image, return_tensors="pt").pixel_values[0],
        )
    library: Any = importlib.import_module("timm")
    model = library.create_model(name, pretrained=True, num_classes=0).eval()
    return model, library.data.create_transform(**library.data.resolve_model_data_config(model))


@torch.no_grad()
def main(root: str, name: str) -> None:
    model, transform = backbone(name)
    features: dict[str, Any] = {}
    labels: dict[str, Any] = {}
    for split in ("train", "val", "test"):
        images = ImageFolder(f"{root}/{split}", transform)
        loader = DataLoader(images, batch_size=32, num_workers=min(8, len(os.sched_getaffinity(0))))
        features[split] = torch.cat([model(batch) for batch, _ in loader]).numpy()
        labels[split] = np.array(images.targets)
    scaler = StandardScaler().fit(features["train"])
    train, val, test = map(scaler.transform, features.values())
    heads = [
        LogisticRegression(C=c, max_iter=1000).fit(train, labels["train"]) for c in np.logspace(-3, 2, 6)
    ]
    best = max(heads, key=lambda head: head.score(val, labels["val"]))
    print(f"test accuracy {best.score(test, labels['test'])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
