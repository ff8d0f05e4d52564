"""Seeded, stratified cuts of a data set."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data.images import Images
from ddp_suite.data.labels import Labels, strata
from ddp_suite.data.randomness import Indices, Purpose, permutation
from ddp_suite.data.source import Source
from ddp_suite.errors import UserError

log = logging.getLogger(__name__)
Mask = NDArray[np.bool_]
Groups = NDArray[Any] | None


def _shuffled_places(labels: Indices, *key: int) -> tuple[Indices, Indices]:
    """Each sample's place in a shuffle of its class, and the size of that class."""
    shuffled = permutation(len(labels), *key)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    places = np.empty_like(labels)
    places[by_class] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return places, sizes[labels]


def hold_out_mask(labels: Labels, groups: Groups, fraction: float, seed: int) -> Mask:
    """`fraction` of the images, evenly from each class. No class loses its last image or group."""
    kinds = strata(labels)
    group_of = np.arange(len(kinds)) if groups is None else np.unique(groups, return_inverse=True)[1]
    rarest_first = np.lexsort((kinds, np.bincount(kinds)[kinds]))
    _, firsts, images = np.unique(group_of[rarest_first], return_index=True, return_counts=True)
    places, sizes = _shuffled_places(kinds[rarest_first[firsts]], seed, Purpose.SPLIT)
    by_need = np.argsort((places + 0.5) / sizes, kind="stable")
    free = by_need[(places < sizes - 1)[by_need]]
    wanted = max(1, round(fraction * len(kinds)))
    return np.isin(group_of, free[:wanted] if groups is None else _nearest(free, images, wanted))


def _nearest(free: Indices, images: Indices, wanted: int) -> list[int]:
    """Those of the free groups, in their order, that bring the hold-out nearer to its size."""
    if not len(free):
        raise UserError("No group can be held out, since each is the only one of its class.")
    taken = []
    total = 0
    for group in free.tolist():
        if total + images[group] / 2 < wanted:
            taken.append(group)
            total += images[group]
    taken = taken or [int(free[images[free].argmin()])]
    if not wanted / 2 <= (total := images[taken].sum()) <= 2 * wanted:
        log.warning("Whole groups give a hold-out of %d images, where %d were asked for.", total, wanted)
    return taken


def hold_out(images: Images, fraction: float, seed: int) -> tuple[Images, Images]:
    """The rest, and the part that is held out."""
    is_held = hold_out_mask(images.labels, None, fraction, seed)
    return images.select(np.flatnonzero(~is_held)), images.select(np.flatnonzero(is_held))


def folds_of(labels: Labels, groups: Groups, folds: int, seed: int) -> Indices:
    """Each image's fold."""
    kinds = strata(labels)
    found = np.empty(len(labels), np.int64)
    names, group_of = np.unique(np.arange(len(kinds)) if groups is None else groups, return_inverse=True)
    if len(names) < folds or (groups is not None and np.bincount(kinds).max() < folds):
        kind = "images" if groups is None else "groups"
        raise UserError(f"dataset.folds={folds} is too many for {len(names)} {kind}.")
    if groups is None:
        places, _ = _shuffled_places(kinds, seed, Purpose.SPLIT)
        found[np.lexsort((places, kinds))] = np.arange(len(kinds)) % folds
        return found
    from sklearn.model_selection import StratifiedGroupKFold

    shuffled = permutation(len(names), seed, Purpose.SPLIT)[group_of]  # Its own shuffle differs by version.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        for fold, (_, own) in enumerate(StratifiedGroupKFold(folds).split(kinds, kinds, shuffled)):
            found[own] = fold
    return found


def subset(images: Images, count: int, seed: int) -> Images:
    if len(images) <= count:
        return images
    places, sizes = _shuffled_places(strata(images.labels), seed, Purpose.SUBSET)
    return images.select(np.sort(np.argsort(places / sizes, kind="stable")[:count]))


def stratified(labels: Labels, count: int, seed: int) -> Indices:
    """A few samples to look at: one of each class before any class's second."""
    places, _ = _shuffled_places(kinds := strata(labels), seed, Purpose.SUBSET)
    shuffled = permutation(len(labels), seed, Purpose.SUBSET)
    chosen = shuffled[np.argsort(places[shuffled], kind="stable")[:count]]
    return chosen[np.argsort(kinds[chosen], kind="stable")]


def cut(
    source: Source,
    val_fraction: float,
    max_images: int | None,
    seed: int,
    fold: tuple[int, int] | None = None,
) -> Source:
    """`fold` is its number and how many there are. It takes the place of any val that the data has."""
    splits = source.splits()
    train = source.train
    account = source.account
    is_held = None
    if fold:
        is_held = folds_of(train.labels, source.groups, fold[1], seed) == fold[0]
        origin = "fold {} of {}".format(*fold)
        own_val = [f"the data's own {len(splits['val']):,} val images"] if "val" in splits else []
        account = replace(account, unused=account.unused + own_val, folded_fingerprint=source.fingerprint())
    elif "val" not in splits and val_fraction > 0:
        is_held = hold_out_mask(train.labels, source.groups, val_fraction, seed)
        origin = "held out"
    if is_held is not None:
        take = train.select if max_images else train.split_off
        splits["train"] = take(np.flatnonzero(~is_held))
        splits["val"] = take(np.flatnonzero(is_held))
        origin += (
            "" if source.groups is None else f" ({len(np.unique(source.groups[is_held])):,} whole groups)"
        )
        account = replace(account, origins=account.origins | {"val": f"train, {origin}"})
    if max_images:
        splits = {name: subset(images, max_images, seed) for name, images in splits.items()}
    return replace(source.with_splits(splits), account=account)
