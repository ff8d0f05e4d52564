"""Each image's features: computed once, shared out over the ranks, and kept by rank 0."""

import hashlib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.feature_store import Features, FeatureStore, Values
from ddp_suite.data.identity import Identities
from ddp_suite.data.loader import Batch
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.randomness import Indices
from ddp_suite.data.torch_images import TorchImages
from ddp_suite.errors import JobError, UserError
from ddp_suite.models.export import example_input
from ddp_suite.models.heads import Backbone, keys_of, last_layers, trial_features
from ddp_suite.models.weights import weights_hash
from ddp_suite.probing.threads import Threads

_PIXELS_ON_A_CPU = 4 * 224**2  # In one pass, so that its maps stay in a core's cache.
_SECONDS_A_ROUND = 2
_MOST_IMAGES_A_ROUND = 4096


@dataclass(frozen=True)
class Extraction:
    """Only rank 0 has the features."""

    features: dict[str, Features]
    computed: int
    reused: int
    images_per_second: float | None
    """Of this job, or else of the one with these ranks and threads that last computed such features."""

    def describe(self) -> str:
        return f"{self.computed:,} computed, {self.reused:,} reused"


class Extractor:
    """Every rank makes one, of its own copy of the same model."""

    def __init__(self, model: nn.Module, data: PreparedData, runtime: Runtime, batch_size: int) -> None:
        """It takes the model over. `batch_size` is a GPU's, and a CPU's most."""
        self._data = data
        self._runtime = runtime
        height, width = data.preprocessing.shape
        fitting_the_cache = min(batch_size, max(2, _PIXELS_ON_A_CPU // (height * width)))
        self._batch_size = batch_size if runtime.is_accelerator else fitting_the_cache
        self._name = ""
        self._store: FeatureStore | None = None
        if runtime.world.is_leader:
            with runtime.watchdog.during("opening the features' cache"):
                self._open_store(model)
        runtime.broadcast(runtime.for_scoring(model).state_dict().values())
        self._backbone = Backbone(runtime.folded(model, example_input(data.preprocessing, 1)))

    def _open_store(self, model: nn.Module) -> None:
        """Trial features tell apart the models that have the same weights, and pool or activate otherwise."""
        data = self._data
        trial = trial_features(model, example_input(data.preprocessing), len(data.classes))
        head = keys_of(model, last_layers(model))
        body = {key: value for key, value in model.state_dict().items() if key not in head}
        runtime = self._runtime
        device = runtime.describe()["device_name"]
        arithmetic = (
            device,
            runtime.precision,
            runtime.channels_last,
            runtime.matmul_convolutions,
            self._batch_size,
        )
        behaviour = hashlib.sha256(trial.numpy().tobytes()).hexdigest()
        self._name = f"{weights_hash(body)} {behaviour} {data.preprocessing.as_dict()} {arithmetic}"
        images = sum(data.image_counts().values())
        kept = None if self._has_datasets else data.cache.features(self._name, trial.shape[1], images)
        self._store = kept or FeatureStore(trial.shape[1])

    @property
    def _has_datasets(self) -> bool:
        """Nothing tells when a Dataset's transform has changed, so its features are not kept."""
        return any(isinstance(images, TorchImages) for images in self._data.splits.values())

    def close(self) -> None:
        if self._store:
            self._store.close()

    def extract(self, splits: list[str], threads: Threads, check_stop: Callable[[], None]) -> Extraction:
        """`check_stop` is called on all ranks at once. What was computed until it raises is kept."""
        world = self._runtime.world
        features = {}
        computed = 0
        seconds = 0.0
        for split in splits:
            identities = self._identities(split) if self._store else None
            missing = world.broadcast(self._missing(identities))
            began = time.monotonic()
            with _progress(split, len(missing), is_shown=world.is_leader) as bar:
                for samples, values in self._rounds(split, missing, threads, check_stop):
                    assert self._store and identities is not None
                    self._store.add(identities[samples], values)
                    bar.update(len(samples))
            computed += len(missing)
            seconds += time.monotonic() - began
            if self._store and identities is not None:
                features[split] = self._found(self._store, identities)
        reused = sum(len(self._data.splits[split]) for split in splits) - computed
        return Extraction(features, computed, reused, world.broadcast(self._speed(computed, seconds)))

    def _identities(self, split: str) -> Identities:
        if not self._has_datasets:
            return self._data.source.splits()[split].identities
        place = list(self._data.splits).index(split)
        return np.arange(len(self._data.splits[split]), dtype=np.uint64) + np.uint64(place << 48)

    def _missing(self, identities: Identities | None) -> Indices:
        if not self._store or identities is None:
            return np.arange(0)
        with self._runtime.watchdog.during("reading the features' cache"):
            lacking = np.flatnonzero(self._store.rows(identities) < 0)
        return np.sort(lacking[np.unique(identities[lacking], return_index=True)[1]])

    def _found(self, store: FeatureStore, identities: Identities) -> Features:
        with self._runtime.watchdog.during("reading the features' cache"):
            rows = store.rows(identities)
        if (rows < 0).any():
            raise JobError("The features' cache has lost what was just written. Set loader.cache_dir.")
        return Features(store, rows)

    def _rounds(
        self, split: str, missing: Indices, threads: Threads, check_stop: Callable[[], None]
    ) -> Iterator[tuple[Indices, Values]]:
        """On rank 0, what each rank has computed in the last seconds."""
        if not len(missing):
            return
        runtime = self._runtime
        world = runtime.world
        starts = range(0, len(missing), self._batch_size)[world.rank :: world.size]
        own = (MicroBatch(missing[start : start + self._batch_size]) for start in starts)
        with closing(self._data.loader(split, runtime.device, runtime.cores).batches(own)) as batches:
            passes = threads.map(self._forward, batches)
            while True:
                done = self._round(passes)
                for samples, values in filter(None, world.gather(done)):
                    self._refuse_infinite(split, samples, values)
                    yield samples, values
                check_stop()
                if not world.any(bool(done)):
                    return

    def _round(self, passes: Iterator[tuple[Indices, Tensor]]) -> tuple[Indices, Values] | None:
        deadline = time.monotonic() + _SECONDS_A_ROUND
        done = []
        for samples, values in passes:
            self._runtime.watchdog.note(f"computing the features of image {samples[0]}")
            done.append((samples, values))
            if time.monotonic() > deadline or len(done) * self._batch_size >= _MOST_IMAGES_A_ROUND:
                break
        if not done:
            return None
        return np.concatenate([part for part, _ in done]), torch.cat([part for _, part in done]).cpu().numpy()

    def _forward(self, loaded: tuple[MicroBatch, Batch]) -> tuple[Indices, Tensor]:
        """A short batch is filled up, since an image's last bits vary with its batch's size."""
        micro_batch, batch = loaded
        count = len(batch.images)
        images = batch.images
        if count < self._batch_size:
            images = torch.cat([images, images[:1].expand(self._batch_size - count, -1, -1, -1)])
        with torch.no_grad(), self._runtime.autocast():
            return micro_batch.samples, self._backbone(self._runtime.in_layout(images))[:count]

    def _refuse_infinite(self, split: str, samples: Indices, values: Values) -> None:
        if len(odd := samples[~np.isfinite(values).all(axis=1)]):
            name = self._data.source.splits()[split].names()[odd[0]]
            remedy = (
                "Check its weights." if self._runtime.precision == "fp32" else "Try backend.precision=fp32."
            )
            raise UserError(f"The model's features of {name} in {split} are not finite. {remedy}")

    def _speed(self, computed: int, seconds: float) -> float | None:
        """With too few images for every rank to warm up, an earlier figure is the better one."""
        if not self._store:
            return None
        runtime = self._runtime
        cache = self._data.cache
        name = f"{self._name} speed {runtime.world.size} {runtime.cores}"
        earlier = cache.recall(name)
        if computed <= earlier.get("images", 0) / 2:
            return earlier.get("images_per_second")
        cache.note(name, {"images": computed, "images_per_second": computed / seconds})
        return computed / seconds


def _progress(split: str, total: int, is_shown: bool) -> "tqdm[object]":
    quiet = {} if sys.stderr.isatty() else {"mininterval": 30.0, "maxinterval": 30.0, "delay": 30}
    options = {"delay": 1, "leave": False, "disable": not is_shown} | quiet
    return tqdm(total=total, desc=f"Features of {split}", unit="img", **options)  # type: ignore[call-overload,no-any-return]
