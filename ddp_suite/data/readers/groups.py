"""Finding patients and the like, where nobody has named them: in a column's name, or in folders."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ddp_suite.data.readers.naming import class_name, names_contents, split_in

_KINDS = (  # Of two columns, the one for the larger group is taken.
    *("patient", "subject", "participant", "person", "individual", "donor", "animal", "case", "study"),
    *("specimen", "slide", "lesion", "video", "scene", "session", "group"),
)
_ENDINGS = ("id", "", "uid", "instanceuid", "no", "nr", "num", "number", "code", "name")
_COLUMNS = {
    name: rank for rank, name in enumerate(["pid", *(kind + end for kind in _KINDS for end in _ENDINGS)])
}
_FOLDER = re.compile(rf"(?i)({'|'.join(_KINDS[:-1])}|pat|sub|subj|p)[\W_]*(id)?[\W_]*\d+")
_FEWEST_FOLDERS = 5


def group_column(spellings: Collection[str]) -> str | None:
    """Such as `patient`, `patientid` or `lesionno`, among names without case or punctuation."""
    return min((name for name in spellings if name in _COLUMNS), key=_COLUMNS.__getitem__, default=None)


@dataclass(frozen=True)
class FolderGroups:
    by_folder: dict[str, str]
    example: str
    are_patients: bool
    """By their names. Other folders may be kinds, which a published split rightly has on both sides."""


def folder_groups(classes_in: Mapping[str, set[str]], top: str) -> FolderGroups | None:
    """`classes_in` has each folder's classes.

    The groups are a level of folders that are named like `patient_7`, or else the first level with five
    names. Classes, splits and the likes of `images` are no level. Most classes must have several groups.
    """
    names = {folder: _other_folders(folder.removeprefix(top), own) for folder, own in classes_in.items()}
    found = []
    for level in range(max(map(len, names.values()), default=0)):
        by_folder = {folder: own[level] for folder, own in names.items() if level < len(own)}
        distinct = set(by_folder.values())
        are_patients = all(map(_FOLDER.match, distinct))
        if (are_patients or len(distinct) >= _FEWEST_FOLDERS) and _parts_most_classes(by_folder, classes_in):
            example = min(by_folder).removeprefix(top).strip("/").split("/")
            place = example[: example.index(by_folder[min(by_folder)]) + 1]
            found.append(FolderGroups(by_folder, "/".join(place), are_patients))
    return max(found, key=lambda groups: groups.are_patients, default=None)


def _other_folders(path: str, classes: set[str]) -> Sequence[str]:
    names = [name for name in path.split("/") if name and not (split_in(name) or names_contents(name))]
    own = next((place for place, name in enumerate(names) if class_name(name) in classes), None)
    return [name for place, name in enumerate(names) if place != own]


def _parts_most_classes(by_folder: Mapping[str, str], classes_in: Mapping[str, set[str]]) -> bool:
    groups = defaultdict(set)
    for folder, classes in classes_in.items():
        for name in classes:
            groups[name].add(by_folder.get(folder))
    return 2 * sum(len(own) > 1 for own in groups.values()) >= len(groups)
