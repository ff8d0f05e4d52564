"""Zip and tar files, whose members are read where they lie."""

import bz2
import gzip
import lzma
import os
import posixpath
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from ddp_suite.data.cache import Cache
from ddp_suite.data.decoding import Member, reading
from ddp_suite.data.identity import identity_of
from ddp_suite.data.images import name_and_size
from ddp_suite.data.labels import Labels
from ddp_suite.data.packed import MOST_IMAGE_BYTES, Container, PackedImages, SpanReader
from ddp_suite.data.pruning import Lease
from ddp_suite.data.readers.listing import DEEPEST, IMAGE_SUFFIXES, Folder, is_visible
from ddp_suite.errors import UserError

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_UTF8_NAMES = 0x800
_UNICODE_PATH = 0x7075
Span = tuple[str, int, int]
"""A member's name, where it starts, and its size."""


@contextmanager
def indexing(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        gzip.BadGzipFile,
    ) as error:
        raise UserError(f"{path} is cut off or damaged: {error}. Copy or download it again.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot use {path}: {str(error).removesuffix('.')}.") from error


class Members(Container):
    def __init__(self, path: Path, spans: Sequence[Span], lease: Lease | None = None) -> None:
        super().__init__(path, lease)
        self._names = np.array([os.fsencode(name) for name, _, _ in spans], dtype=bytes)
        self._spans = np.array([span[1:] for span in spans], dtype=np.int64).reshape(-1, 2)
        self.choose(identity_of(self._spans))  # A shard's samples may have several images.

    def name(self, row: int) -> str:
        return f"{self.path}/{os.fsdecode(self._names[row])}"

    def size_of(self, row: int) -> int:
        return int(self._spans[row, 1])

    def read(self, row: int) -> bytes:
        raise NotImplementedError

    def fingerprint(self, row: int) -> bytes:
        return name_and_size(self._names[row], self.size_of(row))


class Tar(Members):
    def __init__(self, path: Path, spans: Sequence[Span], plain: Path, lease: Lease) -> None:
        super().__init__(path, spans, lease)
        self._plain = SpanReader(plain)

    def read(self, row: int) -> bytes:
        return self._plain.read(*self._spans[row].tolist())


class _Zip(Members):
    """A member's start is its number in the zip's directory."""

    _threads_share_files = True

    def read(self, row: int) -> bytes:
        if self.size_of(row) > MOST_IMAGE_BYTES:
            raise ValueError("it is larger than 1 GiB")
        file = self.opened(zipfile.ZipFile, self.path)
        return file.read(file.infolist()[self._spans[row, 0]])


def plain_tar(path: Path, cache: Cache) -> Path:
    """The file itself, or if it is compressed a plain copy in the cache."""
    with path.open("rb") as file:
        start = file.read(6)
    if not (unpack := next((u for magic, u in _UNPACKERS.items() if start.startswith(magic)), None)):
        return path

    def write(copy: IO[bytes]) -> None:
        with unpack(path) as file:
            shutil.copyfileobj(file, copy)

    container = Container(path)
    if copy := cache.copy(str(path.absolute()), container.stamp, container.size, write):
        return copy
    raise UserError(
        f"{path} is compressed, so it cannot be read at random. Decompress it to a plain .tar, "
        "or leave loader.cache on, with room for a copy in loader.cache_dir and loader.cache_limit_gb."
    )


def tar_spans(plain: Path) -> list[Span]:
    return [span for part in _tar_parts(plain) for span in part]


def _tar_parts(plain: Path) -> Iterator[list[Span]]:
    """Of each of the tars that `cat` has joined. tarfile stops after the first.

    Raises TarError for a file that ends early, which tarfile alone may take for a shorter one.
    """
    with plain.open("rb") as file:
        while True:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                members = archive.getmembers()
                file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.TarError(f"it has no proper end after {len(members):,} files")
            yield _member_spans(members)
            while (block := file.read(tarfile.BLOCKSIZE)) and not any(block):
                pass
            if not block:
                return
            file.seek(-len(block), os.SEEK_CUR)


def _folder_spans(plain: Path) -> list[Span]:
    """Unpacking joined tars would lose an image for each name that two of them share."""
    spans: list[Span] = []
    names = set[str]()
    for part in _tar_parts(plain):
        own = {posixpath.normpath(name) for name, _, _ in part if name.lower().endswith(IMAGE_SUFFIXES)}
        if twice := own & names:
            raise ValueError(
                f"it is several tars joined, and two of them have {min(twice)}. Unpack them apart"
            )
        names |= own
        spans += part
    return spans


def _member_spans(members: list[tarfile.TarInfo]) -> list[Span]:
    by_name = {posixpath.normpath(member.name): member for member in members if member.isreg()}
    spans = []
    for member in members:
        beside = posixpath.dirname(member.name) if member.issym() else ""
        is_link = member.islnk() or member.issym()
        content = (
            by_name.get(posixpath.normpath(posixpath.join(beside, member.linkname))) if is_link else member
        )
        if not content:
            raise ValueError(
                f"{member.name} links to {member.linkname}, which is no file in it. Pack it with -h"
            )
        if content.issparse():
            raise ValueError(f"{member.name} is a sparse file. Pack it without --sparse")
        if content.isreg():
            spans.append((member.name, content.offset_data, content.size))
    return spans


def _zip_spans(path: Path) -> list[Span]:
    with zipfile.ZipFile(path) as file:
        members = [(number, member) for number, member in enumerate(file.infolist()) if not member.is_dir()]
    if any(member.flag_bits & 1 for _, member in members):
        raise ValueError("it has a password. Unpack it")
    return [(_zip_name(member).replace("\\", "/"), number, member.file_size) for number, member in members]


def _zip_name(member: zipfile.ZipInfo) -> str:
    """From the name as it is stored, since only Python 3.12 and later read the Unicode path field."""
    name = member.orig_filename
    if member.flag_bits & _UTF8_NAMES:
        return name
    stored = name.encode("cp437")
    extra = member.extra
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        # A checksum of another name means that the file was renamed since.
        if kind == _UNICODE_PATH and size > 5 and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(stored)):
            return extra[9 : 4 + size].decode(errors="replace")
        extra = extra[4 + size :]
    with suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
        return stored.decode()
    return name


class _ArchiveFolder(Folder):
    def __init__(self, path: str, members: Members, rows: dict[str, int]) -> None:
        super().__init__(path)
        self._members = members
        self._rows = rows

    def stored(self, path: str) -> Member:
        with reading(path):
            return Member(path, self._members.read(self._rows[path]))

    def read(self, path: str, most_bytes: int) -> bytes:
        with indexing(self._members.path):
            return self._members.read(self._rows[path])

    def as_images(self, paths: Sequence[str], labels: Labels) -> PackedImages:
        places = np.array([(0, self._rows[path]) for path in paths], dtype=np.int64).reshape(-1, 2)
        return PackedImages([self._members], places, labels)


def open_archive(path: Path, cache: Cache) -> Folder:
    """As the folder that it would unpack to."""
    with indexing(path):
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\x03\x04"
        if is_zip:
            members: Members = _Zip(path, spans := _zip_spans(path))
        elif (
            (plain := plain_tar(path, cache)) == path
            and path.suffix != ".tar"
            and not tarfile.is_tarfile(path)
        ):
            raise UserError(f"dataset.root={path} is not a folder, a zip or a tar. Point it at the images.")
        else:
            spans = cache.remembered(
                f"{path.absolute()} tar", "spans", Container(path).stamp, lambda: _folder_spans(plain)
            )
            members = Tar(path, spans, plain, cache.lease)
    rows: dict[str, int] = {}
    folders = {str(path): _ArchiveFolder(str(path), members, rows)}
    parts_by_row = {
        row: [p for p in name.split("/") if p not in ("", ".")] for row, (name, _, _) in enumerate(spans)
    }
    for row, parts in sorted(parts_by_row.items(), key=lambda item: item[1]):
        if len(parts) > DEEPEST:
            raise UserError(f"{path} has folders nested over {DEEPEST} deep, the limit.")
        if parts and all(map(is_visible, parts)):
            folder = folders[str(path)]
            for part in parts[:-1]:
                if (inner := f"{folder.path}/{part}") not in folders:
                    folder.folders.append(folders.setdefault(inner, _ArchiveFolder(inner, members, rows)))
                folder = folders[inner]
            if (file_path := f"{folder.path}/{parts[-1]}") not in rows:
                folder.files.append(file_path)
            rows[file_path] = row  # Of two with one name, the later replaces the earlier, as in unpacking.
    return folders[str(path)]
