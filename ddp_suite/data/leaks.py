"""Keeping copies, groups and images that a model has seen from standing on both sides of a split."""

import base64
import zlib

import numpy as np

from ddp_suite.data.identity import Identities
from ddp_suite.data.images import FileImages, Images
from ddp_suite.data.labels import as_text, lost_classes
from ddp_suite.data.randomness import Indices
from ddp_suite.data.source import Mask, Source
from ddp_suite.errors import UserError, counted, some

_KEEP = "dataset.duplicates=keep"


def without_copies(source: Source, drops_ambiguous: bool) -> Source:
    """Train without the images and the groups that val or test has."""
    source = _without_ambiguous(source) if drops_ambiguous else _refuse_ambiguous(source)
    for split in [name for name in ("test", "val") if name in source.splits()]:
        is_copy = np.isin(source.train.identities, source.splits()[split].identities)
        if is_copy.all() and not isinstance(source.train, FileImages):  # Files are refused, as a wrong link.
            is_train = np.isin(source.splits()[split].identities, source.train.identities)
            source = source.without(split, is_train)
            source = source.noting(
                f"{split} loses all of train's images, which it had too ({_KEEP} keeps them)"
            )
        else:
            source = _trimmed(source, is_copy, f"that {split} has too", _KEEP)
    return _without_test_in_val(without_held_out_groups(source))


def without_held_out_groups(source: Source) -> Source:
    if source.groups is None or not source.held_out_groups:
        return source
    is_shared = np.isin(source.groups, np.concatenate(list(source.held_out_groups.values())))
    override = "dataset.groups=false" if source.account.guessed_groups else _KEEP
    return _trimmed(source, is_shared, "of groups that val or test has too", override)


def _trimmed(source: Source, is_lost: Mask, which: str, override: str) -> Source:
    if not is_lost.any():
        return source
    labels = source.train.labels
    emptied = lost_classes(labels, labels[~is_lost], source.classes)
    if emptied or is_lost.all():
        first = source.train.select(np.flatnonzero(is_lost)[:1]).names()[0]
        raise UserError(
            f"For {some(emptied) or 'any class'}, train has only images {which}, such as {first}. A score "
            f"there would be one on training images. Remove the copy or the link, or add {override}."
        )
    lost = counted(int(is_lost.sum()), "image")
    return source.without("train", is_lost).noting(f"train loses {lost} {which} ({override} keeps them)")


def _without_test_in_val(source: Source) -> Source:
    """Picking the best epoch on most of the test set would raise its score. A stray copy cannot."""
    if not (source.val and source.test):
        return source
    is_copy = np.isin(source.val.identities, source.test.identities)
    shared = counted(int(is_copy.sum()), "image")
    if np.isin(source.test.identities, source.val.identities).mean() > 0.5:
        return source.without("val", is_copy).noting(
            f"val loses {shared} that test has too ({_KEEP} keeps them)"
        )
    return source.noting(f"val shares {shared} with test") if is_copy.any() else source


def _ambiguous(*splits: Images) -> Identities:
    """Of the images that have copies with other labels."""
    identities = np.concatenate([images.identities for images in splits])
    labels = np.concatenate([images.labels for images in splits])
    order = np.argsort(identities, kind="stable")
    repeats = np.flatnonzero(identities[order[1:]] == identities[order[:-1]])
    differs = labels[order[repeats]] != labels[order[repeats + 1]]
    return np.unique(identities[order[repeats[differs.any(axis=1) if differs.ndim > 1 else differs]]])


def _refuse_ambiguous(source: Source) -> Source:
    """Train loses its copy of a held-out image anyway, and a published array or shard cannot be mended."""
    splits = source.splits().values()
    are_files = isinstance(source.train, FileImages)
    if not len(ambiguous := _ambiguous(*splits) if are_files else np.concatenate([*map(_ambiguous, splits)])):
        return source
    places: dict[str, str] = {}
    for split, images in source.splits().items():
        copies = images.select(np.flatnonzero(images.identities == ambiguous[0]))
        for name, label in zip(copies.names(), as_text(copies.labels, source.classes), strict=True):
            places.setdefault(label, f"{split} image {name} is {label or 'of no class'}")
    raise UserError(
        f"The data has {counted(len(ambiguous), 'image')} with copies under other labels: "
        f"{some(places.values(), 3)}. Mend the labels, or add dataset.duplicates=drop_ambiguous to train "
        f"without them, or {_KEEP}."
    )


def _without_ambiguous(source: Source) -> Source:
    is_ambiguous = np.isin(source.train.identities, _ambiguous(*source.splits().values()))
    return _trimmed(source, is_ambiguous, "with copies under other labels", _KEEP)


def copy_sets(images: Images) -> Indices | None:
    """For each image, the number of its first copy. None if there are no copies."""
    _, firsts, inverse = np.unique(images.identities, return_index=True, return_inverse=True)
    return firsts[inverse] if len(firsts) < len(images) else None


def joined(groups: Indices, copies: Indices) -> Indices:
    """Groups that share an image are one."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    count = int(groups.max()) + 1
    links = coo_matrix((np.ones(len(groups), bool), (groups, groups[copies])), shape=(count, count))
    merged: Indices = connected_components(links, directed=False)[1][groups]
    return merged


def renumbered_groups(groups: Indices) -> Indices:
    """From 0. An image with none, which has -1, is a group by itself."""
    return np.unique(np.where(groups < 0, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]


def with_their_groups(source: Source, seen: Identities) -> Identities:
    """And the source's other images of the same patients or the like."""
    splits = source.splits()
    groups = {split: own for split, own in source.groups_by_split().items() if split in splits}
    if not (len(seen) and groups):
        return seen
    identities = np.concatenate([splits[split].identities for split in groups])
    numbers = np.concatenate(list(groups.values()))
    return np.union1d(seen, identities[np.isin(numbers, numbers[np.isin(identities, seen)]) & (numbers >= 0)])


def seen_in_train(source: Source, seen: Identities) -> Mask:
    """With the rest of their groups."""
    is_seen = np.isin(source.train.identities, seen) if len(seen) else np.zeros(len(source.train), bool)
    return is_seen if source.groups is None else np.isin(source.groups, source.groups[is_seen])


def without_seen(source: Source, split: str, seen: Identities) -> Source:
    if not (len(seen) and split in source.splits()):
        return source
    is_seen = (
        seen_in_train(source, seen) if split == "train" else np.isin(source.splits()[split].identities, seen)
    )
    if not is_seen.any():
        return source
    lost = (
        f"{split} loses {counted(int(is_seen.sum()), 'image')} whose content or group the weights have seen"
    )
    return source.without(split, is_seen).noting(f"{lost} (dataset.score_seen=true keeps them)")


def packed(source: Source, seen: Identities) -> str:
    """Which of the source's images are among these, at a bit for each. Empty if none is."""
    if not (is_seen := np.isin(source.identities(), seen)).any():
        return ""
    return base64.b64encode(zlib.compress(np.packbits(is_seen).tobytes())).decode()


def unpacked(source: Source, text: str) -> Identities:
    """Only of use on the source that was packed, which its fingerprint tells."""
    identities = source.identities()
    bits = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return identities.compress(np.unpackbits(bits, count=len(identities)))
