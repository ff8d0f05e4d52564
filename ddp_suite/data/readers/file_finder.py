"""Finding the image that a table names."""

from collections import defaultdict
from pathlib import PurePosixPath

from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.naming import class_name, names_masks, split_in, strictest


class FileFinder:
    """Matches a path typed on another machine, or a bare name, to the file that shares most of its end."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._folders = set[str]()
        self._by_name: dict[str, dict[str, None]] = defaultdict(dict)
        for inner in folder.walk():
            self._folders.add(inner.path)
            for path in inner.images:
                name = class_name(name_of(path)).casefold()
                for spelling in {name, name.rpartition(".")[0] or name}:
                    self._by_name[spelling][path] = None

    def folders_of(self, path: str) -> list[str]:
        """From the top one down to the file's own."""
        return path[len(self.folder.path) :].strip("/").split("/")[:-1]

    def candidates(self, typed: str, split: str | None = None) -> list[str]:
        """`split` is the table's own, which tells train/1.jpg from test/1.jpg."""
        typed = typed.replace("\\", "/")
        parts = PurePosixPath(class_name(typed).casefold()).parts
        named = self._by_name.get(parts[-1], {}) if parts else {}
        exact = typed if typed.startswith("/") else f"{self.folder.path}/{typed.removeprefix('./')}"
        if exact in named:
            return [exact]
        if len(parts) > 1 and (matches := _sharing_most(list(named), parts[:-1])):
            return self._likeliest(matches, split)
        # `cats/1.jpg` must not be taken for `dogs/1.jpg` when the folder `cats` is here.
        is_missing = len(parts) > 1 and exact.rpartition("/")[0] in self._folders
        return [] if is_missing else self._likeliest(list(named), split)

    def _likeliest(self, paths: list[str], split: str | None) -> list[str]:
        if len(paths) > 1 and split:
            paths = [p for p in paths if strictest(map(split_in, self.folders_of(p))) == split] or paths
        if len(paths) > 1:  # Only a folder that tells them apart counts: the data set may be about masks.
            shared = set.intersection(*(set(self.folders_of(path)) for path in paths))
            paths = [p for p in paths if not any(map(names_masks, set(self.folders_of(p)) - shared))] or paths
        return paths


def _sharing_most(paths: list[str], typed_folders: tuple[str, ...]) -> list[str]:
    folders = {path: tuple(class_name(path).casefold().split("/")[:-1]) for path in paths}
    for depth in range(len(typed_folders), 0, -1):
        if matches := [path for path in paths if folders[path][-depth:] == typed_folders[-depth:]]:
            return matches
    return []
