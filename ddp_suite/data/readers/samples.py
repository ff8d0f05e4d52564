"""The table that a reader gives: a row for each image, with what the files say of it, and no more."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from ddp_suite.data.packed import Container
from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.naming import split_named
from ddp_suite.data.readers.text import Cell, as_cell, tidy_group, tidy_labels
from ddp_suite.errors import UserError

Place = str | tuple[Container, int]
"""A file's path, or a container and a row of it."""
ClassOrder = list[str] | str | None
"""dataset.classes: the names in order, a file with one to a line, `numeric` or `text`."""
ORDERS = (None, "numeric", "text")


class Origin(NamedTuple):
    """The table, shard or folder that lists some samples."""

    name: str
    """As a run's first lines show it."""
    path: str
    split: str | None = None
    """What its own name or place says."""
    has_cells: bool = True
    """Else its labels are the names of folders, which cannot have a typist's slips."""
    has_number_labels: bool = False
    """Stored as numbers, where a table or a folder has only text."""
    label_column: str = ""
    has_class_columns: bool = False
    guessed_group_column: str = ""


_USERS_READER = Origin("its reader", "the samples")


class Sample(NamedTuple):
    image: Place
    labels: Cell
    """A list of class names, or text as someone typed it, which may hold several. "" is an empty cell."""
    split: str | None = None
    """What its row says."""
    group: str | None = None
    folder_split: str | None = None
    """What the folders that it lies in say."""
    origin: Origin = _USERS_READER
    line: int = 0

    @property
    def image_name(self) -> str:
        return name_of(self.image) if isinstance(self.image, str) else self.image[0].name(self.image[1])

    def refusal(self, problem: str) -> UserError:
        row = f"line {self.line}" if self.line else self.image_name
        return UserError(f"Cannot use {self.origin.path}: {row} {problem}.")


@dataclass
class SampleTable:
    """An image may have several rows. `settle` makes a `Source` of it."""

    samples: Sequence[Sample]
    classes: ClassOrder = None
    root: Path | None = None
    stored_classes: Sequence[str] = ()
    """In the files' own order, if they list them."""
    unused: list[str] = field(default_factory=list)
    folder: Folder | None = None
    """Where the paths lead, which may be into an archive."""
    has_paths: bool = False
    """Whether its containers name their rows by paths, whose folders may be groups."""
    label_separator: str | None = None
    first_label: int | None = None
    """Which number the first of `classes` names."""
    eval_as: str | None = None

    def __post_init__(self) -> None:
        self.samples = [_typed(row) if row.origin is _USERS_READER else row for row in self.samples]
        if isinstance(self.classes, Path):
            self.classes = str(self.classes)
        elif not isinstance(self.classes, str | None):
            self.classes = list(map(str, self.classes))


def _typed(sample: Any) -> Sample:
    """From values as a database or a data frame gives them."""
    image = sample.image if isinstance(sample.image, tuple) else str(sample.image)
    if isinstance(image, tuple) and not isinstance(image[1], Integral):
        raise UserError(f"A container's row must be a whole number, not {image[1]!r}.")
    split = str(as_cell(sample.split))
    group = tidy_group(str(as_cell(sample.group)))
    typed = Sample(image, "", split_named(split), group or None)
    try:
        typed = typed._replace(labels=tidy_labels(as_cell(sample.labels)))
    except ValueError as error:
        raise typed.refusal(str(error)) from None
    if split and not typed.split:
        raise typed.refusal(f"has the split {split!r}: use train, val or test")
    return typed
