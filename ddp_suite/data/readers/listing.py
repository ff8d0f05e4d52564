"""Folders of files, listed when they are first asked about."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from ddp_suite.data.decoding import BrokenImage, Stored, open_image
from ddp_suite.data.images import FileImages, Images
from ddp_suite.data.labels import Labels
from ddp_suite.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp"),
    *(".gif", ".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
)
_OTHER_SUFFIXES = (".txt", ".csv", ".json", ".xml", ".md", ".db", ".ini")
DEEPEST = 100
_LEFTOVERS = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LEFTOVERS


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


class Folder:
    """On a disk or in an archive. Files go by their whole paths, and everything is sorted by name."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = name_of(path)
        self.real_path = path

    @cached_property
    def entries(self) -> tuple[list["Folder"], list[str]]:
        """Its folders and its files."""
        return [], []

    def stored(self, path: str) -> Stored:
        raise NotImplementedError

    def read(self, path: str, most_bytes: int) -> bytes:
        raise NotImplementedError

    def as_images(self, paths: Sequence[str], labels: Labels) -> Images:
        raise NotImplementedError

    @property
    def folders(self) -> list["Folder"]:
        return self.entries[0]

    @property
    def files(self) -> list[str]:
        return self.entries[1]

    @cached_property
    def images(self) -> list[str]:
        return [path for path in self.files if self._is_image(path)]

    @cached_property
    def holds_images(self) -> bool:
        """At any depth. One that cannot be listed may, and is named if it turns out to be needed."""
        try:
            return bool(self.images) or any(folder.holds_images for folder in self.folders)
        except UserError:
            return True

    @property
    def image_folders(self) -> list["Folder"]:
        return [folder for folder in self.folders if folder.holds_images]

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def all_images(self) -> list[str]:
        paths = (path for folder in self.walk() for path in folder.images)
        return sorted(paths, key=lambda path: path.split("/"))

    def find(self, name: str) -> str | None:
        """A file by its path from here, in any letter case."""
        first, _, rest = name.removeprefix("./").partition("/")
        if rest:
            inner = (folder.find(rest) for folder in self.folders if folder.name.lower() == first.lower())
            return next(filter(None, inner), None)
        matches = [path for path in self.files if name_of(path).lower() == first.lower()]
        return min(matches, key=lambda path: name_of(path) != first, default=None)

    def _is_image(self, path: str) -> bool:
        """By its name, or else by its first bytes."""
        if path.lower().endswith(IMAGE_SUFFIXES + _OTHER_SUFFIXES):
            return path.lower().endswith(IMAGE_SUFFIXES)
        try:
            with open_image(self.stored(path)):
                return True
        except BrokenImage:
            return False


class DiskFolder(Folder):
    """Links are followed, except up to a folder above, which would bring in all its neighbours."""

    def __init__(self, path: str | Path, above: tuple[str, ...] = ()) -> None:
        super().__init__(str(path))
        self.real_path = os.path.realpath(path).rstrip("/") + "/"
        self._chain = (*above, self.real_path)

    @cached_property
    def entries(self) -> tuple[list[Folder], list[str]]:
        if len(self._chain) > DEEPEST + 2:
            top = Path(self.path).parents[DEEPEST]
            raise UserError(f"{top} has folders nested over {DEEPEST} deep, the limit.")
        try:
            with os.scandir(self.path) as found:
                entries = sorted((e for e in found if is_visible(e.name)), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"Cannot list {self.path}: {error.strerror}.") from error
        folders = list[Folder]()
        files = []
        for entry in entries:
            if _is_folder(entry):
                inner = DiskFolder(entry.path, self._chain)
                if not any(above.startswith(inner.real_path) for above in self._chain):
                    folders.append(inner)
            elif entry.is_symlink() or entry.is_file():
                files.append(entry.path)
        return folders, files

    def find(self, name: str) -> str | None:
        return str(path) if (path := Path(self.path, name)).is_file() else super().find(name)

    def stored(self, path: str) -> str:
        return path

    def read(self, path: str, most_bytes: int) -> bytes:
        if Path(path).stat().st_size > most_bytes:
            raise ValueError(f"it is larger than {most_bytes / 2**30:g} GiB")
        return Path(path).read_bytes()

    def as_images(self, paths: Sequence[str], labels: Labels) -> FileImages:
        return FileImages(paths, labels)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads in a circle.
        return False


def data_folder(root: str | Path, usual_names: Iterable[str] = ()) -> Path:
    """`root` is the data set's folder, or the folder that holds it."""
    if not (root := Path(root)).is_dir():
        raise UserError(f"dataset.root={root} is not a folder. Point it at the images.")
    return next((root / name for name in usual_names if (root / name).is_dir()), root)
