"""Seeded, stratified cuts of a data set."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data import leaks
from ddp_suite.data.identity import Identities
from ddp_suite.data.images import Images
from ddp_suite.data.labels import Labels, strata
from ddp_suite.data.randomness import Indices, Purpose, permutation
from ddp_suite.data.source import Mask, Source
from ddp_suite.errors import UserError, counted

Groups = NDArray[Any] | None
_SCORE_SEEN = "Give the data a val split of new images, or add dataset.score_seen=true."


class TooFewGroups(UserError):
    pass


def _shuffled_places(labels: Indices, *key: int) -> tuple[Indices, Indices]:
    """Each sample's place in a shuffle of its class, and the size of that class."""
    shuffled = permutation(len(labels), *key)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    places = np.empty_like(labels)
    places[by_class] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return places, sizes[labels]


def hold_out_mask(
    labels: Labels,
    groups: Groups,
    fraction: float,
    seed: int,
    is_seen: Mask | None = None,
    needs_two_classes: bool = False,
) -> Mask:
    """`fraction` of the images, evenly from each class. No class loses its last image or group."""
    kinds = strata(labels)
    group_of = np.arange(len(kinds)) if groups is None else np.unique(groups, return_inverse=True)[1]
    rarest_first = np.lexsort((kinds, np.bincount(kinds)[kinds]))
    _, firsts, images = np.unique(group_of[rarest_first], return_index=True, return_counts=True)
    places, sizes = _shuffled_places(of_group := kinds[rarest_first[firsts]], seed, Purpose.SPLIT)
    by_need = np.argsort((places + 0.5) / sizes, kind="stable")
    free = by_need[(places < sizes - 1)[by_need]]
    wanted = max(1, round(fraction * len(kinds)))
    if is_seen is not None and is_seen.any() and not len(free := free[~np.isin(free, group_of[is_seen])]):
        raise UserError(f"No image can be held out, since the weights were trained on them. {_SCORE_SEEN}")
    if groups is None:
        return np.isin(group_of, free[:wanted])
    taken = _nearest(free, images, wanted)
    if needs_two_classes and len(set(kinds[np.isin(group_of, taken)])) == 1:  # Or any constant scores 100%.
        taken += free[of_group[free] != of_group[taken[0]]][:1].tolist()
    return np.isin(group_of, taken)


def _nearest(free: Indices, images: Indices, wanted: int) -> list[int]:
    """Those of the free groups, in their order, that bring the hold-out nearer to its size."""
    if not len(free):
        raise TooFewGroups("No group can be held out, since each is the only one of its class.")
    taken = []
    total = 0
    for group in free.tolist():
        if total + images[group] / 2 < wanted:
            taken.append(group)
            total += images[group]
    return taken or [int(free[images[free].argmin()])]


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
        raise TooFewGroups(f"dataset.folds={folds} is too many for {len(names)} {kind}.")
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


def subset(labels: Labels, count: int, seed: int) -> Indices:
    places, sizes = _shuffled_places(strata(labels), seed, Purpose.SUBSET)
    return np.sort(np.argsort(places / sizes, kind="stable")[:count])


def stratified(labels: Labels, count: int, seed: int) -> Indices:
    """A few samples to look at: one of each class before any class's second."""
    places, _ = _shuffled_places(kinds := strata(labels), seed, Purpose.SUBSET)
    shuffled = permutation(len(labels), seed, Purpose.SUBSET)
    chosen = shuffled[np.argsort(places[shuffled], kind="stable")[:count]]
    return chosen[np.argsort(kinds[chosen], kind="stable")]


def with_hold_out(
    source: Source, fraction: float, seed: int, seen: Identities, copies: Indices | None
) -> Source:
    groups = _units(source, copies)
    is_named = source.groups is not None and not source.account.guessed_groups
    is_seen = leaks.seen_in_train(source, seen)
    is_held = hold_out_mask(source.train.labels, groups, fraction, seed, is_seen, not is_named)
    return _with_val(source, is_held, "held out", bool(is_seen.any()), copies)


def with_fold(
    source: Source, fold: int, folds: int, seed: int, seen: Identities, copies: Indices | None
) -> Source:
    """It takes the place of any val that the data has. Seen images are in no fold."""
    is_seen = leaks.seen_in_train(source, seen)
    labels = source.train.labels
    is_free = ~is_seen
    if source.groups is None and copies is not None:  # Copies follow their first, which is far quicker.
        is_free &= copies == np.arange(len(copies))
    if is_seen.any() and is_free.sum() < folds:
        raise UserError(
            f"The weights were trained on too many of the images for {folds} folds. {_SCORE_SEEN}"
        )
    groups = None if source.groups is None else _units(source, copies)
    is_held = np.zeros(len(labels), bool)
    is_held[is_free] = (
        folds_of(labels[is_free], None if groups is None else groups[is_free], folds, seed) == fold
    )
    own_val = [f"the data's own {len(source.val):,} val images"] if source.val else []
    source = source.with_account(
        unused=source.account.unused + own_val,
        folded_fingerprint=source.fingerprint(),
        folded_content_fingerprint=source.content_fingerprint(),
    )
    is_held = is_held if copies is None else is_held[copies]
    return _with_val(source, is_held, f"fold {fold} of {folds}", bool(is_seen.any()), copies)


def with_unseen_as_val(source: Source, seen: Identities) -> Source:
    return _with_val(source, ~leaks.seen_in_train(source, seen), "all", True, None)


def _units(source: Source, copies: Indices | None) -> Indices | None:
    """What must stay on one side."""
    if source.groups is None or copies is None:
        return copies if source.groups is None else source.groups
    return leaks.joined(source.groups, copies)


def _with_val(source: Source, is_held: Mask, how: str, spares_seen: bool, copies: Indices | None) -> Source:
    account = source.account
    if spares_seen:
        how += " of the images that the weights were not trained on"
    if source.groups is not None:
        how += f" ({counted(len(np.unique(source.groups[is_held])), 'whole group')})"
    if source.groups is not None and account.guessed_groups:
        source = source.noting(f"groups are {account.guessed_groups} (dataset.groups=false ignores them)")
    if copies is not None:
        count = len(copies) - len(np.unique(copies))
        source = source.noting(f"{count:,} of train's images are copies, and stay with their originals")
    splits = source.splits()
    splits["train"] = source.train.split_off(np.flatnonzero(~is_held))
    splits["val"] = source.train.split_off(np.flatnonzero(is_held))
    groups = source.groups_by_split()
    if source.groups is not None:
        groups |= {"train": source.groups[~is_held], "val": source.groups[is_held]}
    return source.with_splits(splits, groups).with_account(origins=account.origins | {"val": f"train, {how}"})


def with_at_most(source: Source, count: int, seed: int) -> Source:
    """A split that loses nothing is selected too, and is then no longer cached with the rest."""
    kept = {name: subset(images.labels, count, seed) for name, images in source.splits().items()}
    return source.with_splits(
        {name: images.select(kept[name]) for name, images in source.splits().items()},
        {name: groups[kept[name]] for name, groups in source.groups_by_split().items() if name in kept},
    )


def with_val_in_train(source: Source) -> Source:
    splits = source.splits()
    if not (val := splits.pop("val", None)):
        return source
    splits["train"] = source.train.followed_by(val)
    groups = source.groups_by_split()
    if groups:
        of_val = groups.pop("val", np.full(len(val), -1))
        unused = max(own.max(initial=0) for own in (of_val, *groups.values())) + 1 + np.arange(len(val))
        groups["train"] = np.concatenate([groups["train"], np.where(of_val < 0, unused, of_val)])
    origins = dict(source.account.origins)
    if "val" in origins:
        origins["train"] += f" and {origins.pop('val')}"
    return source.with_splits(splits, groups).with_account(origins=origins)
