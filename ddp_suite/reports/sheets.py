"""Sheets of captioned images."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.reports.figures import drawing, shorten

COLUMNS = 8
_SIDE = 1.3
_GAP = 0.14
_LINE = 0.14
_TITLE = 0.4


def _as_seen(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """A model's input as images x height x width x 3, from 0 to 1. Of many bands, the first three."""
    images = images.detach().float().cpu().permute(0, 2, 3, 1)
    if preprocessing.from_dataset == "float":  # How they were scaled is not known.
        images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    else:
        images = images * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean)
    shown = images[..., :3] if images.shape[3] >= 3 else images[..., :1].expand(-1, -1, -1, 3)
    return shown.nan_to_num().clamp(0, 1)


def draw_sheet(
    path: Path, sections: Mapping[str, Sequence[tuple[Tensor, str]]], preprocessing: Preprocessing
) -> None:
    """Each section has a title, and a model's inputs with their captions. The units are inches."""
    if not sections:
        return
    lines = 1 + max(caption.count("\n") for section in sections.values() for _, caption in section)
    shape = np.array(preprocessing.shape)
    height, width = _SIDE * shape / shape.max()
    row = height + _LINE * lines + _GAP
    total = sum(_TITLE + row * math.ceil(len(section) / COLUMNS) for section in sections.values())
    with drawing(path, COLUMNS * (_SIDE + _GAP), total) as figure:
        figure.set_layout_engine("none")  # One set of axes is several times faster than one for each image.
        axes = figure.add_axes((0, 0, 1, 1))
        top = 0.0
        for title, section in sections.items():
            axes.text(_GAP / 2, top + _TITLE / 2, title, size=12, va="center")
            images = _as_seen(torch.stack([image for image, _ in section]), preprocessing)
            for place, (image, (_, caption)) in enumerate(zip(images, section, strict=True)):
                x = _GAP / 2 + place % COLUMNS * (_SIDE + _GAP)
                y = top + _TITLE + place // COLUMNS * row
                axes.imshow(image.numpy(), extent=(x, x + width, y + height, y), aspect="auto")
                text = "\n".join(shorten(line, 24) for line in caption.split("\n"))
                axes.text(x, y + height + 0.03, text, size=8, va="top")
            top += _TITLE + row * math.ceil(len(section) / COLUMNS)
        axes.set(xlim=(0, COLUMNS * (_SIDE + _GAP)), ylim=(total, 0))
        axes.set_axis_off()
