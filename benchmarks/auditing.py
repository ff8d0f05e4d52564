"""`ddp-suite audit` on planted faults, beside cleanlab on the same features.

python benchmarks/auditing.py ROOT [OVERRIDES]

ROOT has the class folders of train and val. 5% of their labels are swapped, and 100 images are saved again at
a quarter to all of their size and a JPEG quality of 30 to 95. It needs `pip install cleanlab`.
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from cleanlab.rank import get_label_quality_scores
from PIL import Image
from sides import python
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ddp_suite.data.feature_store import FeatureStore
from ddp_suite.data.identity import identity_of_file

RANDOM = np.random.default_rng(0)


def audit(root: Path, cache: Path, table: str) -> list[dict[str, str]]:
    python(
        "-m",
        "ddp_suite",
        "audit",
        f"dataset.root={root}",
        f"loader.cache_dir={cache}",
        f"output={root}_audit",
        *sys.argv[2:],
    )
    with Path(f"{root}_audit", table).open() as file:
        return list(csv.DictReader(file))


def linked(files: list[Path], labels: list[str], root: Path) -> list[Path]:
    links = [
        root / file.parts[-3] / label / f"{number}{file.suffix}"
        for number, (file, label) in enumerate(zip(files, labels, strict=True))
    ]
    for link, file in zip(links, files, strict=True):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    return links


def cached_features(cache: Path, files: list[Path]) -> np.ndarray:
    (entry,) = cache.glob("*.features")
    width = int(json.loads(entry.with_suffix(".json").read_text())["stamp"])
    store = FeatureStore(width, entry.open("rb", buffering=0))
    return store.read(store.rows(np.array([identity_of_file(bytes(file)) for file in files], np.uint64)))


def swapped_labels(files: list[Path], folder: Path) -> None:
    classes, labels = np.unique([file.parent.name for file in files], return_inverse=True)
    is_wrong = RANDOM.permutation(len(files)) < len(files) // 20
    labels = (labels + is_wrong * RANDOM.integers(1, len(classes), len(files))) % len(classes)
    links = linked(files, list(classes[labels]), folder / "swapped")
    places = {
        row["image"]: place
        for place, row in enumerate(audit(folder / "swapped", folder / "cache", "suspects.csv"))
    }
    doubts = {"ddp-suite": -np.array([places.get(str(link), len(files)) for link in links], float)}
    features = cached_features(folder / "cache", files)
    for strength in (0.01, 0.1, 1):
        head = make_pipeline(StandardScaler(), LogisticRegression(C=strength, max_iter=1000))
        probabilities = cross_val_predict(head, features, labels, cv=5, method="predict_proba")
        for method in ("self_confidence", "normalized_margin"):
            doubts[f"cleanlab, C={strength}, {method}"] = -get_label_quality_scores(
                labels, probabilities, method=method
            )
    count = is_wrong.sum()
    for name, doubt in doubts.items():
        found = is_wrong[np.argsort(-doubt)[:count]].sum()
        precision = average_precision_score(is_wrong, doubt)
        print(f"{name}: average precision {precision:.4f}, and {found} of the first {count} are swapped")
    print(f"ddp-suite lists {len(places)} of {len(files)}", flush=True)


def saved_again(files: list[Path], folder: Path) -> None:
    links = linked(files, [file.parent.name for file in files], folder / "copied")
    planted = set()
    for number in RANDOM.choice(len(files), 100, replace=False):
        copy = (
            folder
            / "copied"
            / RANDOM.choice(["train", "val"])
            / links[number].parent.name
            / f"copy{number}.jpg"
        )
        with Image.open(files[number]) as image:
            size = (np.array(image.size) * RANDOM.uniform(0.25, 1)).round().astype(int)
            image.convert("RGB").resize(tuple(size)).save(copy, quality=int(RANDOM.integers(30, 96)))
        planted.add(frozenset(map(str, (links[number], copy))))
    pairs = {
        frozenset((row["image"], row["twin"]))
        for row in audit(folder / "copied", folder / "cache", "duplicates.csv")
    }
    print(f"Copies: {len(planted & pairs)} of {len(planted)} found, and {len(pairs - planted)} other pairs")


def main() -> None:
    files = sorted(
        file for split in ("train", "val") for file in Path(sys.argv[1], split).absolute().glob("*/*")
    )
    with tempfile.TemporaryDirectory() as scratch:
        swapped_labels(files, Path(scratch))
        saved_again(files, Path(scratch))


if __name__ == "__main__":
    main()
