"""What a checkpoint's weights were trained on, so that they are never scored on it."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ddp_suite.checking import settings
from ddp_suite.data import Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.identity import NO_IDENTITIES, Identities
from ddp_suite.data.settings import DatasetSettings
from ddp_suite.data.torch_images import TorchImages
from ddp_suite.errors import UserError
from ddp_suite.models.weights import weights_hash
from ddp_suite.runs.job import Job
from ddp_suite.training.checkpoint import Checkpoint


@dataclass
class Ancestry:
    """Of the weights that a run starts or goes on from."""

    seen: Identities
    weights_hash: str | None

    @classmethod
    def of(cls, start: Checkpoint) -> "Ancestry":
        return cls(listed_in(start), weights_hash(start["model"]) if start else None)


def training_source(job: Job, builder: DataBuilder, start: Checkpoint) -> Source:
    """A run that goes on is cut as it was, wherever its starting weights have gone."""

    def seen_in(whole: Source) -> Identities:
        if job.has_checkpoint:
            return builder.seen_at_start(whole, job.earlier.get("seen_at_start"))
        if builder.settings.score_seen:
            return NO_IDENTITIES
        return seen_by(start, builder, whole, builder.settings.holds_out_of(whole))

    return builder.training_source(job.typed, seen_in)


def listed_in(checkpoint: Checkpoint) -> Identities:
    return checkpoint["seen"].numpy().view(np.uint64) if "seen" in checkpoint else NO_IDENTITIES


def seen_by(checkpoint: Checkpoint, builder: DataBuilder, whole: Source, holds_out: bool) -> Identities:
    """Refuses a hold-out where that cannot be told: on other data, with no list or one by places."""
    if "seen" in checkpoint:
        is_of_dataset = checkpoint["preprocessing"].get("from_dataset")
        is_by_place = is_of_dataset and isinstance(whole.train, TorchImages) and whole.train.files is None
        if not is_by_place or np.isin(whole.train.identities, listed_in(checkpoint)).any():
            return listed_in(checkpoint)
    elif not checkpoint.get("data_fingerprint"):
        return NO_IDENTITIES
    elif (trained := _train_of_run(checkpoint, builder, whole)) is not None:
        return trained
    if holds_out and set(checkpoint["classes"]) <= set(whole.classes):
        raise UserError(
            "The data is not that of the weights' run, and which of its images they were trained on cannot "
            "be told, so a hold-out may have some. Give the data a val split of new images. "
            "If it has none of that run's, add dataset.score_seen=true."
        )
    return listed_in(checkpoint)


def _train_of_run(checkpoint: Checkpoint, builder: DataBuilder, whole: Source) -> Identities | None:
    then = settings(DatasetSettings, "dataset", checkpoint["config"]["dataset"])
    with suppress(UserError):  # Other data may not allow that run's cut.
        if (trained := builder.cut(whole, wanted=then)).fingerprint() == checkpoint["data_fingerprint"]:
            return builder.identify(trained).train.identities
    return None
