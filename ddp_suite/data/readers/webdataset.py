"""WebDataset's tar shards: files that share a name up to its first dot make one sample."""

import io
import json
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ddp_suite.data.cache import Cache
from ddp_suite.data.packed import Container, SpanReader
from ddp_suite.data.readers.archives import Span, Tar, indexing, plain_tar, tar_spans
from ddp_suite.data.readers.columns import Columns
from ddp_suite.data.readers.groups import group_columns
from ddp_suite.data.readers.listing import IMAGE_SUFFIXES, is_visible
from ddp_suite.data.readers.naming import split_named, strictest
from ddp_suite.data.readers.samples import ClassOrder, SampleTable
from ddp_suite.data.readers.shards import Shard, find_shards, named, table_of_shards
from ddp_suite.data.readers.text import Cell, as_cell, as_text_columns
from ddp_suite.errors import some

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LABELS = ("cls", "cls2", "class", "label", "cls.npy", "label.npy", "labels.npy")
_LONGEST_FIELD = 2**20
_Files = dict[str, Span]
"""Its files, by what follows the first dot."""


def read_webdataset(root: Path, columns: Columns, classes: ClassOrder, cache: Cache) -> SampleTable:
    """A column is a suffix, such as `jpg` or `cls`, or a key of the sample's JSON."""
    files = find_shards(root, _SUFFIXES)
    shards = []
    for path, split in tqdm(files.splits.items(), "Indexing", unit="shard", delay=3, mininterval=10):
        with indexing(path):
            plain = plain_tar(path, cache)
            make_index = partial(_index, plain, columns, split in (None, "train"))
            label, guessed_group, *index = cache.remembered(
                f"{path.absolute()} {columns}", "samples", Container(path).stamp, make_index
            )
            images = Tar(path, [entry[:3] for entry in index], plain, cache.lease)
        labels = named([as_cell(entry[3]) for entry in index])
        marks = [entry[4] for entry in index]
        groups = [entry[5] for entry in index]
        shards.append(Shard(images, files.name(path), split, labels, marks, (), groups, label, guessed_group))
    table = table_of_shards(files, shards, classes)
    table.has_paths = True
    return table


def _index(plain: Path, columns: Columns, needs_labels: bool) -> list[Any]:
    """The columns of labels and of guessed groups, and then each sample's span, label, split and group."""
    samples = _samples(tar_spans(plain))
    images = [_image(sample, columns) for sample in samples]
    reader = SpanReader(plain)
    fields = [_fields(reader, sample, columns) for sample in samples]
    header = list(dict.fromkeys(key for own in fields for key in own))
    label = next((name for name in _LABELS if name in header and not columns.label), None)
    label = label or columns.find("label", header)
    if samples and needs_labels and not label:
        raise columns.lack("label", list(dict.fromkeys([*samples[0], *header])))
    others = as_text_columns(
        {name: [own.get(name, "") for own in fields] for name in header if name != label}
    )
    names = [name for name, _, _ in images]
    labels = [own.get(label or "", "") for own in fields]
    _, marks = columns.marks(others, names)
    marks = [
        strictest([m, _folder_mark(name, own)]) for m, name, own in zip(marks, names, labels, strict=True)
    ]
    groups = (columns.groups(others, names) if samples else None) or [""] * len(samples)
    entries = [[*image, *rest] for image, *rest in zip(images, labels, marks, groups, strict=True)]
    return [label or "", columns.guessed_group(others), *entries]


def _folder_mark(name: str, label: Cell) -> str | None:
    return strictest(split_named(folder) for folder in name.split("/")[:-1] if folder != label)


def _samples(spans: list[Span]) -> list[_Files]:
    samples: list[_Files] = []
    latest: dict[str, _Files] = {}
    for span in spans:
        *folders, name = span[0].removeprefix("./").split("/")
        stem, _, suffix = name.partition(".")
        if suffix and all(map(is_visible, (*folders, name))):
            key = "/".join([*folders, stem])
            suffix = suffix.lower()
            if key not in latest or suffix in latest[key]:  # Shards that were joined repeat their keys.
                samples.append({})
                latest[key] = samples[-1]
            latest[key][suffix] = span
    # A README is no sample, but a label with no image is a damaged one.
    return [
        s for s in samples if any(suffix in _LABELS or f".{suffix}".endswith(IMAGE_SUFFIXES) for suffix in s)
    ]


def _image(sample: _Files, columns: Columns) -> Span:
    """`jpg` is taken beside `mask.png`, but not beside `png`."""
    images = [suffix for suffix in sample if f".{suffix}".endswith(IMAGE_SUFFIXES)]
    images = [suffix for suffix in images if "." not in suffix] or images
    if columns.file:
        images = [suffix for suffix in sample if suffix == columns.file.lower().lstrip(".")]
    if len(images) != 1:
        cause = (
            "several images. Add dataset.columns.file=SUFFIX" if images else f"no {columns.file or 'image'}"
        )
        raise ValueError(f"the sample of {some(name for name, _, _ in sample.values())} has {cause}")
    return sample[images[0]]


def _fields(reader: SpanReader, sample: _Files, columns: Columns) -> dict[str, Cell]:
    fields: dict[str, Cell] = {}
    for suffix, (name, start, size) in sample.items():
        is_text = suffix in (*_LABELS, "split", columns.label, columns.split, columns.group) or _is_group(
            suffix
        )
        if (is_text or suffix == "json") and size <= _LONGEST_FIELD:
            content = reader.read(start, size)
            try:
                value = _value(suffix, content)
            except (ValueError, EOFError, RecursionError) as error:
                raise ValueError(f"{name} cannot be read: {error}") from error
            own = value if isinstance(value, dict) else {suffix: value}
            fields |= {key: as_cell(cell) for key, cell in own.items() if is_text or key not in fields}
    return fields


@lru_cache
def _is_group(suffix: str) -> bool:
    """Asked of every member, and a shard has few suffixes."""
    return bool(group_columns([suffix]))


def _value(suffix: str, content: bytes) -> Any:
    if suffix.endswith("npy"):
        return np.load(io.BytesIO(content)).squeeze()
    return json.loads(content) if suffix.endswith("json") else content.decode()
