"""ImageNet and Tiny ImageNet. The official val is the test set, since the official test has no labels."""

import re
from dataclasses import replace
from pathlib import Path

from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.readers.class_folders import split_folders
from ddp_suite.data.readers.listing import DiskFolder, Folder, data_folder
from ddp_suite.data.readers.naming import class_name, split_in
from ddp_suite.data.readers.samples import Origin, Sample, SampleTable
from ddp_suite.data.readers.settle import settle
from ddp_suite.data.source import Source
from ddp_suite.errors import UserError, some

_KAGGLE = ("imagenet-object-localization-challenge", "ILSVRC", "Data", "CLS-LOC")
_DEVKIT = ("ILSVRC2012_devkit_t12/data", "devkit/data")
_LABEL_FILES = (
    "val_annotations.txt",
    "LOC_val_solution.csv",
    "val.txt",
    "val_labels.txt",
    "imagenet_2012_validation_synset_labels.txt",
)


def tiny_imagenet(root: str | Path) -> Source:
    usual = [place.name for place in sorted(Path(root).glob("tiny[-_]imagenet*"))]
    source = _load(data_folder(root, ("tiny-imagenet-200", *usual)), "Tiny ImageNet")
    return replace(
        source, preprocessing=Preprocessing(64, (0.4802, 0.4481, 0.3975), (0.2302, 0.2265, 0.2262))
    )


def imagenet(root: str | Path) -> Source:
    root = data_folder(root, ("imagenet", "ImageNet", "ILSVRC2012"))
    if split_in(root.name) == "train" and not any(split_in(inner.name) for inner in DiskFolder(root).folders):
        root = root.absolute().parent
    for level in _KAGGLE:
        root = data_folder(root, [level])
    source = _load(root, "ImageNet")
    return replace(
        source, preprocessing=Preprocessing(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.875)
    )


def _load(root: Path, title: str) -> Source:
    top = DiskFolder(root)
    places = split_folders(top, has_labels=lambda folder: True)
    if not (train := {p: c for part in places.get("train", ()) for p, c in _class_folders(part).items()}):
        raise UserError(
            f"{root} has no train/ with class folders. Unpack {title} there, or set dataset.root."
        )
    present = set(train.values())
    order = root / "wnids.txt"
    listed = order.read_text(encoding="utf-8-sig").split() if order.exists() else sorted(present)
    classes = [name for name in listed if name in present]
    samples = _samples(train, places["train"], "train")
    for part in places.get("val", ()):
        samples += _samples(_official_val(part, root, classes), places["val"], "test")
    unused = [f"{part.name}/" for part in places.get("test", ())]
    return settle(SampleTable(samples, classes, root, unused=unused)).with_account(is_standard=True)


def _samples(labels: dict[str, str], parts: list[Folder], split: str) -> list[Sample]:
    origin = Origin(some(part.name for part in parts), parts[0].path, split, has_cells=False)
    cells = {label: (label,) for label in set(labels.values())}
    return [Sample(path, cells[label], origin=origin) for path, label in labels.items()]


def _class_folders(folder: Folder) -> dict[str, str]:
    return {path: class_name(inner.name) for inner in folder.folders for path in inner.all_images()}


def _official_val(folder: Folder, root: Path, classes: list[str]) -> dict[str, str]:
    for place in (folder, *folder.folders[:1]):
        if any(inner.name in classes for inner in place.folders):
            return _class_folders(place)
    places = [Path(folder.path), root := root.absolute()]
    while places[-1].name in _KAGGLE[1:]:  # Kaggle's labels lie at the top.
        places.append(places[-1].parent)
    files = folder.all_images()
    stems = [Path(file).stem for file in files]
    if table := next(filter(Path.is_file, (place / name for place in places for name in _LABEL_FILES)), None):
        labels = _read_labels(table, stems, sorted(classes))
    elif table := next(filter(Path.is_dir, (root / name for name in _DEVKIT)), None):
        labels = _read_devkit(table)
    else:
        raise UserError(
            f"{folder.path} has neither class folders nor a label file: one of {', '.join(_LABEL_FILES)}. "
            "The devkit will do too, unpacked beside it."
        )
    if unlabelled := [Path(file).name for file, stem in zip(files, stems, strict=True) if stem not in labels]:
        raise UserError(f"{table} has no label for {some(unlabelled)}.")
    return {file: labels[stem] for file, stem in zip(files, stems, strict=True)}


def _read_devkit(folder: Path) -> dict[str, str]:
    """Its numbers are its own, and meta.mat has their wnids."""
    from scipy.io import loadmat

    try:
        synsets = loadmat(str(folder / "meta.mat"), squeeze_me=True)["synsets"]
        wnids = {
            int(number): str(wnid)
            for number, wnid in zip(synsets["ILSVRC2012_ID"], synsets["WNID"], strict=True)
        }
        numbers = (folder / "ILSVRC2012_validation_ground_truth.txt").read_text().split()
        return {f"ILSVRC2012_val_{line:08}": wnids[int(number)] for line, number in enumerate(numbers, 1)}
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot use the devkit in {folder}: {error}.") from error


def _read_labels(table: Path, stems: list[str], sorted_classes: list[str]) -> dict[str, str]:
    """Lines of a file name and a wnid or its number among the sorted wnids, or wnids alone in file order."""
    lines = table.read_text(encoding="utf-8-sig").splitlines()
    rows = [re.split(r"[\s,]+", line.strip()) for line in lines if line.strip()]
    if all(len(row) == 1 for row in rows):
        if len(rows) != len(stems) or any(row[0].isdigit() for row in rows):
            raise UserError(
                f"{table} has no file names, so it needs one wnid for each of {len(stems)} images."
            )
        return {stem: row[0] for stem, row in zip(stems, rows, strict=True)}
    by_number = {str(number): name for number, name in enumerate(sorted_classes)}
    return {Path(row[0]).stem: by_number.get(row[1], row[1]) for row in rows if len(row) > 1}
