"""Parquet files with a column of encoded images, as Hugging Face publishes them."""

import json
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from ddp_suite.data.cache import Cache
from ddp_suite.data.packed import Container, SpanReader
from ddp_suite.data.readers.archives import indexing
from ddp_suite.data.readers.columns import Columns
from ddp_suite.data.readers.samples import ClassOrder, SampleTable
from ddp_suite.data.readers.shards import Shard, distinct, find_shards, named, table_of_shards
from ddp_suite.data.readers.text import as_cell, as_text_columns
from ddp_suite.errors import UserError, import_extra

_LARGEST_GROUP = 2**22  # Reading one image costs its whole row group.
_MOST_BYTES_KEPT = 2**27
_PLAIN_TYPES = re.compile("(large_)?string|dictionary|u?int|bool|float|double")


def read_parquet(root: Path, columns: Columns, classes: ClassOrder, cache: Cache) -> SampleTable:
    files = find_shards(root, (".parquet", ".pq"))
    shards = []
    for path, split in files.splits.items():
        with indexing(path), _open(path) as file:
            images = _Column(path, file, _image_column(file.schema_arrow, columns), cache)
            shards.append(_shard(images, file, files.name(path), split, columns))
    return table_of_shards(files, shards, classes)


def _shard(images: Container, file: Any, name: str, split: str | None, columns: Columns) -> Shard:
    header = file.schema_arrow.names
    rows = [f"row {row}" for row in range(file.metadata.num_rows)]
    listed = {column: own for column, own in _class_names(file.schema_arrow).items() if column in header}
    label = columns.find("label", header) or (
        next(iter(listed)) if len(listed) == 1 and not columns.label else None
    )
    plain = [field.name for field in file.schema_arrow if _PLAIN_TYPES.match(str(field.type))]
    table = file.read(list(dict.fromkeys(filter(None, [label, *plain]))), use_threads=False)
    cells = {
        column: named(list(map(as_cell, table[column].to_pylist())), listed.get(column, ()))
        for column in table.column_names
    }
    texts = as_text_columns(cells)
    used, labels = ([label], cells[label]) if label else columns.from_binary(texts, rows)
    if not used and split in (None, "train"):
        raise columns.lack("label", header)
    others = {column: own for column, own in texts.items() if column not in used}
    _, marks = columns.marks(others, rows)
    groups = columns.groups(texts if columns.group else others, rows)
    labels = labels or [""] * len(rows)
    classes = listed.get(label or "", ())
    return Shard(
        images, name, split, labels, marks, classes, groups, label or "", columns.guessed_group(others)
    )


def _open(path: Path) -> Any:
    library = import_extra("pyarrow.parquet", "parquet")
    try:
        return library.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except ValueError as error:
        raise UserError(f"{path} is cut off, damaged or not Parquet: {error}") from error


def _class_names(schema: Any) -> dict[str, list[str]]:
    """By column, from the features that the `datasets` library stores."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            column: own[0] if isinstance(own, list) else own.get("feature", own)
            for column, own in features.items()
        }
        return {
            column: distinct(list(map(str, own["names"])))
            for column, own in inner.items()
            if own.get("_type") == "ClassLabel"
        }
    return {}


def _image_column(schema: Any, columns: Columns) -> str:
    """Its path in the file: a column of bytes, or the field `bytes` of one."""
    paths = {
        field.name: field.name for field in schema if str(field.type).endswith(("binary", "binary_view"))
    }
    paths |= {
        f.name: f"{f.name}.bytes" for f in schema if any(p.name == f"{f.name}.bytes" for p in f.flatten())
    }
    if name := columns.find("file", list(paths)) or (
        len(paths) == 1 and not columns.file and next(iter(paths))
    ):
        return str(paths[name])
    if not paths:
        raise ValueError(f"none of its columns holds encoded images: {', '.join(schema.names)}")
    raise columns.lack("file", list(paths))


def _leaf(column: Any) -> Any:
    return column.flatten()[0] if column.type.num_fields else column


class _Column(Container):
    """Read a row group at a time. If those are large, the images are read from a copy in the cache."""

    _threads_share_files = True

    def __init__(self, path: Path, file: Any, column: str, cache: Cache) -> None:
        super().__init__(path, cache.lease)
        self.choose(column)
        self._column = column
        self._copy = None
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        if max((group.total_byte_size for group in groups if group.num_rows > 1), default=0) > _LARGEST_GROUP:
            size = sum(group.total_byte_size for group in groups)
            name = f"{path.absolute()} {column}"
            if copy := cache.copy(name, self.stamp, size, lambda target: self._write(file, target)):
                self._copy = SpanReader(copy)
                count = int(self._starts[-1]) + 1
                self._starts = np.fromfile(copy, "<i8", offset=copy.stat().st_size - 8 * count)
            else:
                self.slowness = (
                    "Row groups this large are slow to read at random, past 128 MiB of data. Leave "
                    "loader.cache on, with room for a copy, or write row groups of under 4 MB."
                )

    def _write(self, file: Any, copy: IO[bytes]) -> None:
        """The images, and then where each starts."""
        sizes = [0]
        for batch in file.iter_batches(64, columns=[self._column], use_threads=False):
            sizes += [copy.write(content or b"") for content in _leaf(batch.column(0)).to_pylist()]
        copy.write(np.cumsum(sizes).astype("<i8").tobytes())

    def read(self, row: int) -> bytes:
        if self._copy:
            start, end = self._starts[row : row + 2].tolist()
            content = self._copy.read(start, end - start)
        else:
            group = int(np.searchsorted(self._starts, row, side="right")) - 1
            images = _RECENT.row_group(self.opened(_open, self.path), group, self._column)
            content = images[row - int(self._starts[group])].as_py()
        if not content:
            raise ValueError("the row holds no image, or only the path of one")
        return bytes(content)


class _RecentGroups:
    """The row groups that this process read last. The lock also keeps two threads out of one file."""

    def __init__(self) -> None:
        self._groups = dict[tuple[Any, int, str], Any]()
        self._bytes = 0
        self._lock = threading.Lock()

    def row_group(self, file: Any, number: int, column: str) -> Any:
        with self._lock:
            if (key := (file, number, column)) not in self._groups:
                self._groups[key] = _leaf(file.read_row_group(number, [column], use_threads=False).column(0))
                self._bytes += self._groups[key].nbytes
                while self._bytes > _MOST_BYTES_KEPT and len(self._groups) > 1:
                    self._bytes -= self._groups.pop(next(iter(self._groups))).nbytes
            return self._groups[key]


_RECENT = _RecentGroups()
