"""Official splits and groups that lie in files of their own, beside the class folders or the labels."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ddp_suite.data.readers.beside import MOST_FILES, Beside, SideFile, is_submission
from ddp_suite.data.readers.file_finder import FileFinder
from ddp_suite.data.readers.label_table import TABLE_SUFFIXES, LabelTable
from ddp_suite.data.readers.layout import Layout
from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.matlab import read_variables
from ddp_suite.data.readers.naming import HELD_OUT, names_splits, split_in, split_named
from ddp_suite.data.readers.samples import Sample
from ddp_suite.data.readers.settle import split_of
from ddp_suite.data.readers.text import Cell, items_of, tidy_group, to_text
from ddp_suite.errors import UserError, counted

_IGNORING = "add dataset.split_files=false"
_MAX_BYTES = 2**27
_Marks = dict[str, str]
"""Each image's split."""


def take_groups(layout: Layout, beside: Beside) -> None:
    """From the first table that has any, if the labels came with none."""
    table = next((own for own in beside.tables.values() if own.origin.guessed_group_column), None)
    if not table or any(sample.group for sample in layout.samples):
        return
    column = table.origin.guessed_group_column
    groups = {row.image: row.group for own in beside.tables.values() for row in own.samples if row.group}
    origins = {own: own._replace(guessed_group_column=column) for own in {s.origin for s in layout.samples}}
    layout.samples = [s._replace(group=groups.get(s.image), origin=origins[s.origin]) for s in layout.samples]


def follow(layout: Layout, beside: Beside) -> None:
    """Takes out of train what the files beside the data hold out."""
    if not beside.files:
        return
    has_own_splits = any(split_of(sample) != "train" for sample in layout.samples)
    if has_own_splits and (len(layout.table_names) > 1 or layout.columns.split is not None):
        return  # The user has chosen, so the other files are other protocols.
    found = {file: marks for file, marks in _read_all(layout, beside) if marks}
    if not has_own_splits:
        _refuse_unread(beside, found, len(layout.samples))
    if not found:
        return
    marks = _agreed({layout.relative(file.path): own for file, own in found.items()})
    _refuse_most_of_train(layout.samples, marks)
    layout.samples = [
        _marked(sample, *marks.get(str(sample.image), ("train", ""))) for sample in layout.samples
    ]
    used = {sample.origin.name for sample in layout.samples}
    layout.tables |= {file.path: "" for file in found if layout.relative(file.path) in used}


def _read_all(layout: Layout, beside: Beside) -> Iterator[tuple[SideFile, _Marks]]:
    is_competition = any(map(is_submission, beside.files))
    finders: dict[Folder, FileFinder] = {}
    nested = [file for file in beside.files if file.path.lower().endswith((".json", ".mat"))]
    for file in beside.files:
        with suppress(UserError, ValueError, OSError, RecursionError):  # Then it is about something else.
            if table := beside.tables.get(file):
                yield file, _of_table(table, file.split, layout.samples, is_competition)
            elif file.split in HELD_OUT and file.path.lower().endswith(TABLE_SUFFIXES):
                yield file, _of_listed_groups(file, layout.samples)
            elif len(nested) < MOST_FILES and file in nested:
                finders[file.top] = finders.get(file.top) or FileFinder(file.top)
                yield file, _of_nested(file, finders[file.top])


def _of_table(table: LabelTable, split: str | None, samples: list[Sample], is_competition: bool) -> _Marks:
    """A competition's test table may share its files' names with train's, but not their labels."""
    labels = {sample.image: sample.labels for sample in samples}
    rows = [row for row in table.samples if row.image in labels]
    pairs = Counter((row.labels, labels[row.image]) for row in rows)
    commonest: dict[Cell, int] = {theirs: count for (theirs, _), count in reversed(pairs.most_common())}
    agrees = len(rows) - sum(commonest.values()) <= max(1, len(rows) / 10)
    split = split if (agrees if table.has_labels else not is_competition) else None
    return {str(row.image): own for row in rows if (own := row.split or split)}


def _of_listed_groups(file: SideFile, samples: list[Sample]) -> _Marks:
    """Such as `test_patients.txt`, of which most lines begin with a group or a folder that is no class."""
    text, _ = to_text(file.top.read(file.path, _MAX_BYTES))
    listed = {tidy_group(name) for name in re.findall(r"(?m)^\s*\"?([^\s,;\"]+)", text)}
    marks = {}
    met = set[str]()
    for sample in samples:
        folders = set(str(sample.image).removeprefix(file.top.path).split("/")[:-1]) - {
            *items_of(sample.labels)
        }
        if own := listed & {sample.group or "", *map(tidy_group, folders)}:
            marks[str(sample.image)] = str(file.split)
            met |= own
    return marks if 2 * len(met) >= len(listed) else {}


def _of_nested(file: SideFile, finder: FileFinder) -> _Marks:
    """Images that JSON or MATLAB lists under a split's name, beside one, or in a file that is named so."""
    content = file.top.read(file.path, _MAX_BYTES)
    top = read_variables(content) if file.path.lower().endswith(".mat") else json.loads(content)
    return {
        found[0]: split
        for text, split in _texts(top, file.split)
        if split and len(found := finder.candidates(text, split)) == 1
    }


def _texts(value: Any, split: str | None) -> Iterator[tuple[str, str | None]]:
    if isinstance(value, str):
        yield value, split
    elif isinstance(value, dict):
        said = (value.get(key) for key in ("split", "subset", "set", "partition"))
        split = next((split_named(own) for own in said if isinstance(own, str)), None) or split
        for key, inner in value.items():
            if not isinstance(inner, str):
                yield from _texts(inner, split_in(key) or split)
            elif split_named(inner):
                yield key, split_named(inner)
            else:  # Its key, such as `test_size`, says nothing of it.
                yield inner, split
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        for inner in value:
            yield from _texts(inner, split)


def _refuse_unread(beside: Beside, found: Mapping[SideFile, _Marks], image_count: int) -> None:
    if any("test" in marks.values() for marks in found.values()):
        return
    if beside.unclear:
        raise UserError(f"{beside.unclear[0]} To do without that file, {_IGNORING}.")
    for file in beside.files:
        if (
            names_splits(name_of(file.path))
            and file not in found
            and _is_long(file, max(2, image_count // 20))
        ):
            raise UserError(
                f"{file.path} may hold images out, but no split can be read from it. Give it a column of the "
                f"images' files and one of train, val and test. To train on them all the same, {_IGNORING}."
            )


def _is_long(file: SideFile, entries: int) -> bool:
    """Enough to list a split, where a shorter one only describes it."""
    with suppress(UserError, ValueError, OSError):
        content = file.top.read(file.path, _MAX_BYTES).strip()
        return file.path.lower().endswith(".mat") or max(map(content.count, (b"\n", b","))) + 1 >= entries
    return True


def _refuse_most_of_train(samples: list[Sample], marks: Mapping[str, tuple[str, str]]) -> None:
    """`valid_images.txt` may list the files that are not broken."""
    train = [marks.get(str(sample.image)) for sample in samples if split_of(sample) == "train"]
    names = [name for _, name in filter(None, train)]
    if 2 * len(names) > len(train) and not any(split == "train" for split, _ in marks.values()):
        raise UserError(
            f"{names[0]} seems to hold out {len(names)} of {len(train)} images. If so, list the others in a "
            f"train.txt beside it. If it means something else, {_IGNORING}."
        )


def _marked(sample: Sample, split: str, file: str) -> Sample:
    if split == "train" or split_of(sample) != "train":
        return sample
    if sample.split == "train":
        raise UserError(
            f"{file} holds out {sample.image_name}, which {sample.origin.path} marks as train. "
            f"To follow the latter, {_IGNORING}."
        )
    return sample._replace(split=split, origin=sample.origin._replace(name=file))


def _agreed(files: Mapping[str, _Marks]) -> Mapping[str, tuple[str, str]]:
    """Each image's split, and the file that says so. A list such as `trainval` or `train` may include val."""
    marks: dict[str, tuple[str, str]] = {}
    for name, own in files.items():
        clashes = [
            marks[image][1]
            for image, split in own.items()
            if image in marks and "test" in (pair := {split, marks[image][0]}) and len(pair) > 1
        ]
        if clashes:
            raise UserError(
                f"{clashes[0]} and {name} disagree about the split of {counted(len(clashes), 'image')}. "
                f"Name one set of lists, as in 'dataset.labels=[train.txt,test.txt]', or {_IGNORING}."
            )
        for image, split in own.items():
            if split != "train" or image not in marks:
                marks[image] = split, name
    return marks
