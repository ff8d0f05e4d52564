"""Finding patients and the like, where nobody has named them: in a column's name, or in folders."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ddp_suite.data.randomness import Indices
from ddp_suite.data.readers.naming import class_name, names_contents, plain, split_in

_SUBJECTS = "patient|subject|participant|person|individual|donor|animal"
_EVENTS = "case|study|specimen|slide|lesion|video|scene|session"
_ID = "(?:id|idx|uid|uuid|instanceuid|key|no|nr|nbr|num|number|code|name)"
_COLUMNS = [  # Of two columns, the one for the larger group comes first.
    re.compile(f"(?:anon|anonymous|anonymi[sz]ed|deid|original)?{pattern}")
    for pattern in (
        "(?:pid|mrn)",
        f"(?:pt|pat|subj|user|writer|speaker){_ID}",
        *(f"{kind}{_ID}?" for kind in f"{_SUBJECTS}|{_EVENTS}|group".split("|")),
        f"(?:wsi|exam|scan|series|sequence){_ID}",
    )
]
_MAY_BE_ATTRIBUTES = ("person", "individual", "animal", "case", "lesion", "scene", "group")
_FOLDER = re.compile(rf"(?i)({_SUBJECTS}|{_EVENTS}|pat|sub|subj|p)[\W_]*(id)?[\W_]*\d+")
_FEWEST_GROUPS = 5


def group_columns(names: Iterable[str]) -> list[str]:
    """Such as `patient`, `Patient ID` or `lesion_no`."""
    spellings = {name: plain(name) for name in names}
    return [name for pattern in _COLUMNS for name, own in spellings.items() if pattern.fullmatch(own)]


def is_attribute(name: str, cells: Sequence[str]) -> bool:
    """As a `person` of 0 and 1, or a `group` of control and treated."""
    return name.lower() in _MAY_BE_ATTRIBUTES and len(set(cells)) < _FEWEST_GROUPS


@dataclass(frozen=True)
class _FolderGroups:
    by_folder: dict[str, str]
    example: str
    are_patients: bool
    """By their names. Other folders may be kinds, which a published split rightly has on both sides."""


def _folder_groups(classes_in: Mapping[str, set[str]], top: str) -> _FolderGroups | None:
    """`classes_in` has each folder's classes.

    The groups are a level of folders that are named like `patient_7`, or else the first level with five
    names that parts most classes. Classes, splits and the likes of `images` are no level.
    """
    paths = {folder: folder.removeprefix(top) for folder in classes_in}
    names = {folder: _other_folders(paths[folder], own) for folder, own in classes_in.items()}
    found = []
    for level in range(max(map(len, names.values()), default=0)):
        by_folder = {folder: own[level] for folder, own in names.items() if level < len(own)}
        distinct = set(by_folder.values())
        patients = {name: named[0] for name in distinct if (named := _FOLDER.match(name))}
        are_patients = 2 * len(patients) > len(distinct) or _are_record_numbers(distinct)
        share = _share_of_parted_classes(by_folder, classes_in)
        if share and (are_patients or (len(distinct) >= _FEWEST_GROUPS and share >= 0.5)):
            first = min(by_folder)
            example = paths[first].strip("/").split("/")
            groups = {folder: patients.get(name, name) for folder, name in by_folder.items()}
            found.append(
                _FolderGroups(groups, "/".join(example[: example.index(by_folder[first]) + 1]), are_patients)
            )
    return max(found, key=lambda groups: groups.are_patients, default=None)


def _are_record_numbers(names: set[str]) -> bool:
    """As `10253`. A counter may start again in each split, and a year is no patient."""
    return len(names) >= _FEWEST_GROUPS and all(
        re.fullmatch(r"(?!(19|20)\d\d)[1-9]\d{3,}", name) for name in names
    )


def _other_folders(path: str, classes: set[str]) -> Sequence[str]:
    names = [name for name in path.split("/") if name and not (split_in(name) or names_contents(name))]
    own = next((place for place, name in enumerate(names) if class_name(name) in classes), None)
    return [name for place, name in enumerate(names) if place != own]


def _share_of_parted_classes(by_folder: Mapping[str, str], classes_in: Mapping[str, set[str]]) -> float:
    groups = defaultdict(set)
    for folder, classes in classes_in.items():
        for name in classes:
            groups[name].add(by_folder.get(folder))
    return sum(len(own) > 1 for own in groups.values()) / max(1, len(groups))


def groups_of_paths(
    paths: Mapping[str, Sequence[str]], classes: Mapping[str, Sequence[Sequence[str]]], top: str
) -> tuple[dict[str, list[str]], str]:
    """By split, each image's group or "", and where they were found. `classes` has each image's."""

    def classes_in(*splits: str) -> dict[str, set[str]]:
        found = defaultdict[str, set[str]](set)
        for split in splits:
            for folder, own in set(zip(folders[split], classes[split], strict=True)):
                found[folder].update(own)
        return found

    folders = {split: [sys.intern(path.rpartition("/")[0]) for path in own] for split, own in paths.items()}
    if not (found := _folder_groups(classes_in("train"), top)):
        return {}, ""
    splits = ["train"]
    if found.are_patients and (in_all := _folder_groups(classes_in(*paths), top)):
        found = in_all
        splits = list(paths)
    groups = {split: [found.by_folder.get(folder, "") for folder in folders[split]] for split in splits}
    return groups, f"folders such as {found.example}"


def numbered(groups: Mapping[str, Sequence[str]], names: Sequence[str]) -> dict[str, Indices]:
    """Train's come first. One of its images with no group is one by its name, and another split's is -1."""
    if not any(groups.get("train", ())):
        return {}
    own = [group or name for group, name in zip(groups["train"], names, strict=True)]
    held_out = {group for listed in groups.values() for group in listed} - {*own, ""}
    numbers = {group: number for number, group in enumerate([*sorted(set(own)), *sorted(held_out)])}
    return {
        split: np.array([numbers.get(group, -1) for group in listed], np.int64)
        for split, listed in {**groups, "train": own}.items()
    }
