"""A data set as a run uses it: split, cached, and with its preprocessing settled."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from ddp_suite.data.augment import Augment
from ddp_suite.data.bands import describe_levels
from ddp_suite.data.cache import Cache
from ddp_suite.data.images import Images
from ddp_suite.data.labels import class_counts
from ddp_suite.data.loader import Batch, Loader, choose_workers
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Indices
from ddp_suite.data.source import Source
from ddp_suite.errors import some
from ddp_suite.runs.logs import wrapped

_FITTINGS = {
    "squash": "pictures are squashed to keep all of them (dataset.fit=crop keeps the centre)",
    "pad": "pictures are padded to keep all of them",
}


@dataclass(frozen=True)
class PreparedData:
    source: Source
    splits: dict[str, Images]
    """The source's, with cached pixels in place of files."""
    preprocessing: Preprocessing
    workers: int | None = None
    """Loader processes per rank, or None to choose."""
    copy_stream: bool = False
    cache: Cache = field(default_factory=lambda: Cache(mode=False))

    @property
    def classes(self) -> list[str]:
        return self.source.classes

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    @cached_property
    def content_fingerprint(self) -> str:
        return self.source.content_fingerprint()

    def is_cached(self, split: str) -> bool:
        return self.splits[split] is not self.source.splits()[split]

    def image_counts(self) -> dict[str, int]:
        return {name: len(images) for name, images in self.splits.items()}

    def class_counts(self) -> dict[str, int]:
        counts = class_counts(self.splits["train"].labels, len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def account(self) -> list[str]:
        """What was read, in lines for a person."""
        account = self.source.account
        lines = {
            "Classes": some((f"{name} ({count:,})" for name, count in self.class_counts().items()), 10),
            **{f"{split} from": account.origins.get(split) for split in self.splits},
            "Values": describe_levels(self.preprocessing.decoding.levels),
            "Shape": _FITTINGS.get(self.preprocessing.fitting or ""),
            "Unused": some(account.unused, 8),
        }
        read = [wrapped(f"  {title}: ", text.split(", "), ", ") for title, text in lines.items() if text]
        return read + self.notes()

    def notes(self) -> list[str]:
        return [wrapped("  Note: ", note.split(" "), " ") for note in self.source.account.notes]

    def loader(
        self, split: str, device: torch.device, cores: int, augment: Augment | None = None, seed: int = 0
    ) -> Loader:
        images = self.splits[split]
        workers = choose_workers(images, augment, device, cores) if self.workers is None else self.workers
        return Loader(
            images,
            self.preprocessing,
            device,
            augment=augment,
            seed=seed,
            workers=workers,
            copy_stream=self.copy_stream,
        )

    def images(self, split: str, samples: Indices) -> torch.Tensor:
        return self.batch_on_cpu(split, samples).images

    def batch_on_cpu(
        self, split: str, samples: Indices, augment: Augment | None = None, seed: int = 0
    ) -> Batch:
        """A few images to look at, as the model gets them."""
        loader = replace(self, workers=0).loader(split, torch.device("cpu"), 1, augment, seed)
        ((_, batch),) = loader.batches([MicroBatch(samples)])
        return batch
