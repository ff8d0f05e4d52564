"""The public readers of the user's own data. Each lists its format's samples, and has them settled."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from ddp_suite.data.cache import Cache
from ddp_suite.data.readers.arrays import read_arrays
from ddp_suite.data.readers.columns import Columns
from ddp_suite.data.readers.folder import read_folder
from ddp_suite.data.readers.layout import USUAL_TABLE
from ddp_suite.data.readers.parquet import read_parquet
from ddp_suite.data.readers.samples import ClassOrder, SampleTable
from ddp_suite.data.readers.settle import settle
from ddp_suite.data.readers.webdataset import read_webdataset
from ddp_suite.data.source import Source

_FirstLabel = Literal[0, 1] | None
_Separator = Annotated[str, Field(min_length=1)] | None
_EvalAs = Literal["val", "test"] | None


def folder(
    root: str | Path,
    labels: str | list[str] | None = USUAL_TABLE,
    *,
    columns: dict[str, Any] | None = None,
    encoding: str | None = None,
    classes: ClassOrder = None,
    class_depth: PositiveInt | None = None,
    split_files: Literal[False] | None = None,
    first_label: _FirstLabel = None,
    label_separator: _Separator = None,
    eval_as: _EvalAs = None,
    multilabel: bool = False,
    cache: Cache | None = None,
) -> Source:
    """`root` is a folder, or a zip or tar file."""
    tables = [str(name) for name in (labels if isinstance(labels, list) else [labels]) if name is not None]
    wanted = Columns.of(columns, prefers_binary=multilabel)
    table = read_folder(
        Path(root), tables, wanted, encoding, classes, class_depth, split_files is None, cache or Cache()
    )
    return _settled(table, first_label, label_separator, eval_as, multilabel)


def webdataset(
    root: str | Path,
    *,
    columns: dict[str, Any] | None = None,
    classes: ClassOrder = None,
    first_label: _FirstLabel = None,
    label_separator: _Separator = None,
    eval_as: _EvalAs = None,
    multilabel: bool = False,
    cache: Cache | None = None,
) -> Source:
    table = read_webdataset(Path(root), Columns.of(columns), classes, cache or Cache())
    return _settled(table, first_label, label_separator, eval_as, multilabel)


def parquet(
    root: str | Path,
    *,
    columns: dict[str, Any] | None = None,
    classes: ClassOrder = None,
    first_label: _FirstLabel = None,
    label_separator: _Separator = None,
    eval_as: _EvalAs = None,
    multilabel: bool = False,
    cache: Cache | None = None,
) -> Source:
    table = read_parquet(Path(root), Columns.of(columns), classes, cache or Cache())
    return _settled(table, first_label, label_separator, eval_as, multilabel)


def arrays(
    root: str | Path,
    *,
    names: dict[str, Any] | None = None,
    columns: dict[str, Any] | None = None,
    channel_axis: Literal["first", "last"] | None = None,
    classes: ClassOrder = None,
    first_label: _FirstLabel = None,
    label_separator: _Separator = None,
    eval_as: _EvalAs = None,
    multilabel: bool = False,
    cache: Cache | None = None,
) -> Source:
    table = read_arrays(
        Path(root), names, Columns.of(columns), channel_axis, classes, first_label, cache or Cache()
    )
    return _settled(table, first_label, label_separator, eval_as, multilabel)


def _settled(
    table: SampleTable, first_label: int | None, separator: str | None, eval_as: str | None, multilabel: bool
) -> Source:
    table.first_label = first_label
    table.label_separator = " " if separator == "space" else separator
    table.eval_as = eval_as
    return settle(table, multilabel)


def torch_datasets(train: Any, val: Any = None, test: Any = None, classes: list[str] | None = None) -> Source:
    return Source(classes, train, val, test)
