"""What the name of a folder, a file, a key or a column says."""

import re
import unicodedata
from collections.abc import Iterable

USUAL_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLITS = USUAL_SPLITS | {
    "trainval": "train",
    "eval": "eval",  # Val or test, by what else the data has.
    "evaluation": "eval",
    "holdout": "test",
    "heldout": "test",
}
HELD_OUT = ("val", "test", "eval")
_GLUED = re.compile(r"\b([xy]?)(train|val|valid|eval|test)(set|data|images|labels|list|[xy])?\b")
_IMAGES = frozenset({"images", "imgs", "jpeg", "png", "jpg"})
_CONTENTS = _IMAGES | {"data", "dataset"}
_BESIDE_A_SPLIT = _CONTENTS | {"image", "img", "set", "split", "part", "batch", "files", "public", "private"}
_MASKS = {
    "mask",
    "masks",
    "annotation",
    "annotations",
    "labels",
    "segmentation",
    "segmentations",
    "trimaps",
    "gt",
}
_PART = re.compile(
    r"(?i)(?<![a-z])(part|batch|chunk|shard|vol|volume|dis[ck]|archive|folder|images?|imgs?|data)[\W_]*\d+$"
)


def class_name(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS spells accents differently in file names.


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower() or name


def is_number(label: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[0-9]{1,18}", label))


def words(name: str) -> list[str]:
    """Also of `TrainImages`, `testset` and `Xtrain`."""
    spaced = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return _GLUED.sub(r"\1 \2 \3", spaced).split()


def without_split(name: str) -> tuple[str, ...]:
    """What `cars_train` and `cars_test` share."""
    return tuple(word for word in words(name) if word not in SPLITS)


def split_in(name: str) -> str | None:
    """`train`, `Training Data`, `seg_train` and `bullet train` all mention the training split."""
    named = {SPLITS[word] for word in words(name) if word in SPLITS}
    if len(named) > 1 and "train" not in named:
        named.discard("eval")
    return named.pop() if len(named) == 1 else None


def split_named(name: str) -> str | None:
    """For a name that says nothing else, such as `test_images` or `val2017`, but not `test tube`."""
    return split_in(name) if set(words(name)) <= {*SPLITS, *_BESIDE_A_SPLIT} else None


def strictest(marks: Iterable[str | None]) -> str | None:
    """The first that holds an image out, or else train if any says so."""
    found = list(filter(None, marks))
    return next((mark for mark in found if mark != "train"), "train" if found else None)


def names_splits(name: str) -> bool:
    """As `splits.json` and `list_eval_partition.csv` do."""
    return bool({"split", "splits", "partition", "partitions", "setid"} & set(words(name)))


def is_numbered_part(name: str) -> bool:
    return bool(_PART.search(name))


def names_contents(name: str) -> bool:
    """As `images` and `data` do, where a class's name would say what the images show."""
    own = set(words(name))
    return bool(own - {"jpeg", "png", "jpg"}) and own <= _CONTENTS | {"annotations"}


def names_images(name: str) -> bool:
    return (own := set(words(name))) <= _IMAGES | {"image", "img"} and bool(own)


def names_only_masks(name: str) -> bool:
    return names_masks(name) and set(words(name)) <= _MASKS | {"ground", "truth", "groundtruth"}


def names_masks(name: str) -> bool:
    return bool(_MASKS & set(words(name))) or "groundtruth" in "".join(words(name))
