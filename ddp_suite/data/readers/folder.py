"""The user's own images: class folders, with or without split folders, or tables of labels."""

from dataclasses import replace
from pathlib import Path

from ddp_suite.data.cache import Cache
from ddp_suite.data.readers import split_files
from ddp_suite.data.readers.archives import open_archive
from ddp_suite.data.readers.columns import Columns
from ddp_suite.data.readers.layout import USUAL_TABLE, DoubtfulLayout, Layout
from ddp_suite.data.readers.listing import DiskFolder, data_folder
from ddp_suite.data.readers.samples import ClassOrder, SampleTable
from ddp_suite.data.readers.settle import split_of
from ddp_suite.data.readers.unused_files import UnusedFiles
from ddp_suite.errors import UserError, some


def read_folder(
    root: Path,
    tables: list[str],
    columns: Columns,
    encoding: str | None,
    classes: ClassOrder,
    class_depth: int | None,
    follows_split_files: bool,
    cache: Cache,
) -> SampleTable:
    top = open_archive(root, cache) if root.is_file() else DiskFolder(data_folder(root))
    layout = Layout(top, tables, columns, encoding, classes, class_depth)
    try:
        layout.read(top)
    except DoubtfulLayout as doubt:
        _refuse_missing_tables(layout)
        advice = UnusedFiles(layout).advice()
        insisting = " If they are classes, add dataset.class_depth=1." if doubt.may_be_classes else ""
        raise UserError(f"{doubt}{advice}{insisting}") from None
    _refuse_missing_tables(layout)
    unused = UnusedFiles(layout)
    splits = dict.fromkeys(map(split_of, layout.samples))
    if "train" not in splits:
        usual = (
            " It should hold one folder per class, or train/ and val/ that do, or images and a labels.csv."
        )
        held_out = f" to train on, only {some(splits)} ones," if splits else ""
        raise UserError(f"Found no labelled images{held_out} in {top.path}.{unused.advice() or usual}")
    unused.check()
    split_files.take_groups(layout, unused.beside)
    if follows_split_files and tables:
        split_files.follow(layout, unused.beside)
    return SampleTable(layout.samples, classes, root, unused=unused.unused(), folder=top)


def _refuse_missing_tables(layout: Layout) -> None:
    missing = [name for name in layout.table_names if name not in layout.tables.values()]
    if missing and layout.table_names != [USUAL_TABLE]:
        advice = UnusedFiles(layout).advice()
        raise UserError(
            f"dataset.labels={missing[0]} is not a file in {layout.root.path} or its splits.{advice}"
        )
    if not layout.tables and replace(layout.columns, prefers_binary=False, split_order=None) != Columns():
        advice = UnusedFiles(layout).advice() or " Name it with dataset.labels=FILE."
        raise UserError(f"dataset.columns is set, but no table is read.{advice}")
