"""Choosing the labelled split on which a trained model is scored."""

from dataclasses import replace

import numpy as np

from ddp_suite.data import Preprocessing, Source, leaks, splits
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.identity import NO_IDENTITIES
from ddp_suite.data.images import Images
from ddp_suite.data.labels import class_counts
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.statistics import refuse_poor_guess
from ddp_suite.errors import UserError, some
from ddp_suite.runs.logs import log
from ddp_suite.training.checkpoint import Checkpoint, may_have_guessed_ranges
from ddp_suite.training.seen import seen_by


def split_to_score(
    builder: DataBuilder, whole: Source, checkpoint: Checkpoint, split: str | None, inherits_subset: bool
) -> tuple[str, PreparedData]:
    """By default the last one. Its labels are numbered as the checkpoint's classes are."""
    split, source = _unseen_split(builder, whole, checkpoint, split, inherits_subset)
    stored = Preprocessing(**checkpoint["preprocessing"])
    preprocessing = builder.preprocessing(source, stored, is_settled=True)
    if stored.from_dataset == "float" and preprocessing.from_dataset != "float":
        raise UserError(
            "The model was trained on a Dataset's own floats. Give it one with that transform: dataset=torch."
        )
    if not may_have_guessed_ranges(checkpoint):
        refuse_poor_guess(source.splits()[split], preprocessing, "dataset.value_range")
    lacking = sorted(set(checkpoint["classes"]) - set(source.classes))
    if lacking and source.account.has_class_columns:
        raise UserError(
            f"The data has no column for {some(lacking)}, so it does not say which images show that. "
            "If none does, list all the model's classes in dataset.classes."
        )
    data = builder.prepare(source, preprocessing, only=split)
    for note in data.notes():
        log.info("%s", note)
    _renumber(data.splits[split], source.classes, checkpoint["classes"])
    return split, data


def _unseen_split(
    builder: DataBuilder, whole: Source, checkpoint: Checkpoint, split: str | None, inherits_subset: bool
) -> tuple[str, Source]:
    """The run's own cut if this is its data. Otherwise none that it trained on, unless asked."""
    if own := _cut_of_run(builder, whole, checkpoint):
        return _existing(split, own), own
    wanted = builder.settings
    if wanted.root != checkpoint["config"]["dataset"].get("root"):
        # New images: none needs holding out, and the run's subset was one of other data.
        wanted = replace(wanted, max_images=None if inherits_subset else wanted.max_images)
        if not (split or whole.test):
            wanted = replace(wanted, val_fraction=0)
        if not split and checkpoint["data_fingerprint"]:
            wanted = replace(wanted, folds=None, fold=None)
    holds_out = wanted.holds_out_of(whole) and (split == "val" or not (split or whole.test))
    scores_all = split == "train" or wanted.score_seen
    seen = NO_IDENTITIES if scores_all else seen_by(checkpoint, builder, whole, holds_out)
    if len(seen):
        whole = wanted.with_groups_of(builder.identify(whole))
        seen = seen if wanted.keeps_copies_of(whole) else leaks.with_their_groups(whole, seen)
    if holds_out and leaks.seen_in_train(whole, seen).any():
        split = "val"
        source = splits.with_unseen_as_val(whole, seen)
    elif holds_out or split == "train":
        source = builder.cut(whole, wanted=wanted)
    else:  # Nothing is trained, so train's copies and groups do not matter.
        split = _existing(split, whole)
        source = leaks.without_seen(whole, split, seen)
    if (split := split or "val") not in source.splits():
        raise UserError(
            f"The weights were trained on all the images that would be scored as {split}. "
            "To score them all the same, add dataset.score_seen=true."
        )
    if wanted.max_images:
        source = splits.with_at_most(source, wanted.max_images, wanted.split_seed)
    return split, source


def _cut_of_run(builder: DataBuilder, whole: Source, checkpoint: Checkpoint) -> Source | None:
    if not checkpoint["data_fingerprint"]:
        return None
    try:
        source = builder.cut(whole, builder.seen_at_start(whole, checkpoint.get("seen_at_start")))
    except UserError:  # Other data may not allow that cut.
        return None
    if source.fingerprint() != checkpoint["data_fingerprint"]:
        return None
    if whole.account.is_standard or "content_fingerprint" not in checkpoint:  # This spares reading ImageNet.
        return source
    is_same = builder.identify(source).content_fingerprint() == checkpoint["content_fingerprint"]
    return source if is_same else None


def _existing(split: str | None, source: Source) -> str:
    if split and split not in source.splits():
        raise UserError(f"The data has no {split} split, only {some(source.splits())}.")
    return split or list(source.splits())[-1]


def _renumber(images: Images, classes: list[str], trained_classes: list[str]) -> None:
    """By name, so that a missing class shifts nothing."""
    numbers = {name: number for number, name in enumerate(trained_classes)}
    present = (classes[label] for label in np.flatnonzero(class_counts(images.labels)))
    if unknown := [name for name in present if name not in numbers]:
        raise UserError(f"The model was not trained on {some(unknown)}. It knows {some(numbers)}.")
    if images.labels.ndim > 1 and (unlabelled := sorted(set(trained_classes) - set(classes))):
        log.info("No image is labelled %s.", some(unlabelled))
    images.renumber(np.array([numbers.get(name, -1) for name in classes]), len(trained_classes))
