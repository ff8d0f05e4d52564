"""Telling folders that name classes from those that are packaging: splits, parts, wrappers and masks."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.naming import (
    SPLITS,
    USUAL_SPLITS,
    class_name,
    is_numbered_part,
    names_contents,
    names_images,
    names_masks,
    names_only_masks,
    split_in,
    split_named,
    strictest,
    without_split,
    words,
)
from ddp_suite.errors import UserError, some

_MASK_FILE = re.compile(r"(?i)(.+?)[ _-](mask|seg|segmentation|gt)([ _-]?\d+)?")


def contents(folder: Folder) -> list[Folder]:
    """Its folders of images, but for masks that lie beside what they are masks of."""
    inner = folder.image_folders
    if any(names_images(each.name) for each in inner):
        return [each for each in inner if not names_masks(each.name)]
    names = {tuple(words(each.name)) for each in inner}

    def is_masks(each: Folder) -> bool:
        """`face_mask` beside `face` is a class, and `trout_gt` beside `trout` is none."""
        *start, last = words(each.name) or [""]
        if last in ("gt", "segmentation", "segmentations") and tuple(start) in names:
            return True
        return names_only_masks(each.name) and bool(each.images) and _stems(each) <= _stems(folder)

    return [each for each in inner if not is_masks(each)]


def _stem(path: str) -> str:
    return name_of(path).rpartition(".")[0]


def _stems(folder: Folder) -> set[str]:
    return set(map(_stem, folder.images))


def without_mask_files(folder: Folder) -> list[str]:
    """`7_mask.png` is no image of its own beside `7.png`."""
    masks = {path: found[1] for path in folder.images if (found := _MASK_FILE.fullmatch(_stem(path)))}
    stems = _stems(folder) if masks else set()
    return [path for path in folder.images if masks.get(path) not in stems]


def split_folders(folder: Folder, has_labels: Callable[[Folder], object]) -> dict[str, list[Folder]]:
    """With train first, or nothing. A long name needs labels inside, or `bullet train` would count."""
    candidates: dict[str, list[Folder]] = {}
    for inner in contents(folder):
        is_usual = USUAL_SPLITS.keys() & words(inner.name)  # An `eval` beside train/ is left unused.
        if is_usual and (split := split_in(inner.name)) and (split_named(inner.name) or has_labels(inner)):
            candidates.setdefault(split, []).append(inner)
    if not (labelled := [inner for found in candidates.values() for inner in found if has_labels(inner)]):
        return {}
    if "train" not in candidates:
        raise UserError(f"{folder.path} has {some(inner.name for inner in labelled)} but no train folder.")

    def best(split: str) -> list[Folder]:
        found = [inner for inner in candidates[split] if inner in labelled] or candidates[split][:1]
        found = [inner for inner in found if inner.name.lower() in SPLITS] or found
        are_parts = len({tuple(words(f.name)) for f in found}) == 1 and all(
            re.search(r"\d", f.name) for f in found
        )
        if len(found) > 1 and not are_parts:
            raise UserError(
                f"Both {found[0].path} and {found[1].path} look like the {split} split. Keep one."
            )
        return found

    return {split: best(split) for split in ("train", "val", "test") if split in candidates}


def _levels_below(folder: Folder) -> list[Folder]:
    """The next folders that may name something: through splits, and through the likes of `images`."""
    return [
        found
        for inner in contents(folder)
        for found in (_levels_below(inner) if _says_no_class(inner) else [inner])
    ]


def _says_no_class(folder: Folder) -> bool:
    return names_contents(folder.name) or bool(split_named(folder.name))


def _shared_names(folders: Collection[Folder]) -> list[str]:
    """Names that most of these folders' own folders share, as classes would. `patient1` is no such name."""
    counts = Counter(inner.name for folder in folders for inner in _levels_below(folder))
    shared = [name for name, count in counts.items() if count > 1]
    is_serial = len({re.sub(r"\d+", "", name) for name in shared}) == 1 and not re.match(
        r"(?i)(class|label|c|n)?[\W_]*\d+$", shared[0]
    )
    is_likely = len(shared) >= max(2, len(counts) / 2) and not is_serial
    return shared if is_likely and not any(folder.images for folder in folders) else []


def are_parts(folders: Collection[Folder]) -> bool:
    """Numbered, and each with the same classes inside."""
    return all(is_numbered_part(folder.name) for folder in folders) and bool(_shared_names(folders))


def without_second_copy(folders: list[Folder]) -> list[Folder]:
    """Many archives hold all their class folders once more, in a folder beside them."""
    names = {folder.name for folder in folders}
    return [
        folder
        for folder in folders
        if len(names) < 3
        or folder.images
        or {inner.name for inner in contents(folder)} != names - {folder.name}
    ]


def are_splits(folders: Collection[Folder]) -> bool:
    """Whether two of them differ only as `cars_train` and `cars_test` do."""
    marked = {(without_split(f.name), split) for f in folders if (split := split_in(f.name))}
    return len({rest for rest, _ in marked}) < len(marked)


def doubt_about(folders: Collection[Folder]) -> str | None:
    """Why these folders may not be classes, with what to type if they are not."""
    first = min(folders, key=lambda f: f.name, default=None)
    are_nested = not any(f.images for f in folders)
    if first and are_nested and all(words(f.name) == ["fold"] for f in folders):
        return f"They look like folds. To train on one, set dataset.root={first.path}."
    if shared := _shared_names(folders):
        return f"Each holds {some(shared)}. If those are the classes, set dataset.class_depth=2."
    if are_splits(folders):
        return "They look like splits, which need class folders inside or a table of labels."
    if first and are_nested and all({"dataset", "sets"} & set(words(f.name)) for f in folders):
        return "They look like collections. If the folders inside are the classes, set dataset.class_depth=2."
    parts = [folder for folder in folders if is_numbered_part(folder.name)]
    splits = [f for f in folders if split_named(f.name) and SPLITS.get(f.name.lower()) != "train"]
    if len(parts) > 1 or splits:
        found = f"{splits[0].name} names a split." if splits else "They look like numbered parts."
        below = " If the folders inside are the classes, set dataset.class_depth=2."
        return found + (below if all(map(_levels_below, folders)) else "")
    for folder in folders:
        if any(split_named(inner.name) and len(_levels_below(inner)) > 1 for inner in contents(folder)):
            return f"{folder.name} looks like a whole data set. If it is, set dataset.root={folder.path}."
        if names_contents(folder.name):
            below = f" If the classes are in it, set dataset.root={folder.path}."
            return f"{folder.name} names no class.{below if _levels_below(folder) else ''}"
    return None


@dataclass(frozen=True)
class FiledFolder:
    """A folder's own images, with the class and the split that the folders above give them."""

    folder: Folder
    label: str | None
    split: str | None


def file_under(
    folder: Folder, depth: int, label: str | None = None, split: str | None = None
) -> Iterator[FiledFolder]:
    """The class is named `depth` levels down, where `folder` is level 1 and packaging is not counted."""
    label = class_name(folder.name) if depth == 1 else label
    yield FiledFolder(folder, label, split)
    own_words = set(words(label or ""))
    marks = {
        inner: split_named(
            " ".join(word for word in words(inner.name) if word not in own_words or word in SPLITS)
        )
        for inner in contents(folder)
    }
    for inner, named in marks.items():
        is_class = depth == 2 and not (_says_no_class(inner) and contents(inner))
        is_lone_dev = words(inner.name) == ["dev"] and "train" not in marks.values()  # It has other meanings.
        mark = None if is_class or is_lone_dev else named
        is_skipped = depth > 1 and not is_class and _says_no_class(inner)
        yield from file_under(inner, depth - (not is_skipped), label, strictest([split, mark]))
