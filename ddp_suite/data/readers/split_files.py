"""Official splits that lie in files of their own, beside the class folders or the table of labels."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddp_suite.data.readers.file_finder import FileFinder
from ddp_suite.data.readers.listing import name_of
from ddp_suite.data.readers.matlab import read_variables
from ddp_suite.data.readers.naming import split_in, split_named
from ddp_suite.data.readers.samples import Sample
from ddp_suite.data.readers.settle import split_of
from ddp_suite.errors import UserError, counted

NESTED_SUFFIXES = (".json", ".mat")
IGNORING = "add dataset.split_files=false"
_MAX_BYTES = 2**27


@dataclass(frozen=True)
class SplitFile:
    name: str
    marks: dict[str, str]
    """By image."""


def refuse_unread(path: object) -> UserError:
    return UserError(
        f"{path} may hold images out, but no split can be read from it. Give it a column of the images' "
        f"files and one of train, val and test. To train on them all the same, {IGNORING}."
    )


def read_nested(path: str, finder: FileFinder) -> dict[str, str]:
    """Images that JSON or MATLAB lists under a split's name, beside one, or in a file that is named so."""
    with suppress(ValueError, OSError, RecursionError):  # Then it is about something else.
        content = finder.folder.read(path, _MAX_BYTES)
        top = read_variables(content) if path.lower().endswith(".mat") else json.loads(content)
        return {
            found[0]: split
            for text, split in _texts(top, split_in(name_of(path)))
            if split and len(found := finder.candidates(text, split)) == 1
        }
    return {}


def _texts(value: Any, split: str | None) -> Iterator[tuple[str, str | None]]:
    if isinstance(value, str):
        yield value, split
    elif isinstance(value, dict):
        own = value.get("split")
        split = (split_named(own) if isinstance(own, str) else None) or split
        for key, inner in value.items():
            if isinstance(inner, str) and split_named(inner):
                yield key, split_named(inner)
            yield from _texts(inner, split_in(key) or split)
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        for inner in value:
            yield from _texts(inner, split)


def with_splits_of(files: Sequence[SplitFile], samples: Iterable[Sample]) -> list[Sample]:
    """What they hold out leaves train."""
    marks = _agreed(files)
    marked = []
    for sample in samples:
        split, name = marks.get(str(sample.image), ("train", ""))
        if split != "train" and split_of(sample) == "train":
            if sample.split == "train":
                raise UserError(
                    f"{name} holds out {sample.image_name}, which {sample.origin.path} marks as train. "
                    f"To follow the latter, {IGNORING}."
                )
            sample = sample._replace(split=split, origin=sample.origin._replace(name=name))
        marked.append(sample)
    return marked


def _agreed(files: Sequence[SplitFile]) -> Mapping[str, tuple[str, str]]:
    """Each image's split, and the file that says so. A list such as `trainval` or `train` may include val."""
    marks: dict[str, tuple[str, str]] = {}
    for file in files:
        clashes = [
            marks[image][1]
            for image, split in file.marks.items()
            if image in marks and "test" in (pair := {split, marks[image][0]}) and len(pair) > 1
        ]
        if clashes:
            raise UserError(
                f"{clashes[0]} and {file.name} disagree about the split of {counted(len(clashes), 'image')}. "
                f"Name one set of lists, as in 'dataset.labels=[train.txt,test.txt]', or {IGNORING}."
            )
        for image, split in file.marks.items():
            if split != "train" or image not in marks:
                marks[image] = split, file.name
    return marks
