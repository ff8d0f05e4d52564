"""`ddp-suite prepare`: all that needs a network or a long first pass, ahead of the job."""

import copy
from pathlib import Path

from torch import Tensor

from ddp_suite.backends import CpuGloo
from ddp_suite.data import Source
from ddp_suite.data.cache import find_broken
from ddp_suite.data.images import ArrayImages, FileImages, StoredImages
from ddp_suite.data.labels import as_text
from ddp_suite.data.packed import PackedImages
from ddp_suite.data.splits import stratified
from ddp_suite.errors import JobError, UserError, counted, some
from ddp_suite.jobs.building.from_config import ConfigBuilder
from ddp_suite.jobs.building.model import starting_weights
from ddp_suite.jobs.config.composing import fresh_folder, read_arguments
from ddp_suite.jobs.config.resolving import training_config
from ddp_suite.reports.sheets import COLUMNS, draw_sheet
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import log
from ddp_suite.runs.outputs import Outputs
from ddp_suite.tracking.background import BackgroundSender
from ddp_suite.training.components import Components
from ddp_suite.training.seen import training_source

_HOW_READ = {FileImages: "read from files", PackedImages: "read in place", ArrayImages: "in memory"}


def prepare(typed: list[str]) -> int:
    """The backend is not checked: a login node seldom has the job's devices."""
    arguments = read_arguments("prepare", typed)
    config, keys = training_config(arguments.overrides)
    job = Job(config, RunFolder(Path()), arguments.command, typed=keys)
    sheet = Path(arguments.value("hydra.run.dir") or fresh_folder("prepare"), "samples.png")
    outputs = Outputs("prepare", [sheet])
    outputs.refuse_to_replace("Choose another hydra.run.dir.")
    builder = ConfigBuilder(job, BackgroundSender())
    builder.backend = CpuGloo(channels_last=False)
    source = training_source(job, builder.data, starting_weights(job))
    if not builder.data.settings.skip_broken:
        _refuse_broken_files(source)
    components = builder.build(1, source)
    data = components.data
    for name, images in data.splits.items():
        how = _HOW_READ.get(type(images), "read from its Dataset")
        log.info("%s: %s images, %s", name, f"{len(images):,}", "cached" if data.is_cached(name) else how)
    log.info("%s", "\n".join(data.account()))
    sections = {_title(split): _samples(components, split) for split in data.splits}
    try:
        with outputs.writing():
            draw_sheet(sheet, sections, data.preprocessing)
        log.info("Samples, as the model will see them: %s", sheet)
    except JobError as error:  # The working folder may be read-only, and all else is ready.
        log.warning("%s", error)
    size = "x".join(map(str, dict.fromkeys(data.preprocessing.shape)))
    log.info("Ready: %d classes at %s px.", len(data.classes), size)
    return 0


def _title(split: str) -> str:
    return "train, augmented" if split == "train" else split


def _samples(components: Components, split: str) -> list[tuple[Tensor, str]]:
    """From as many classes as fit. They are not mixed, so that each has one label."""
    data = components.data
    is_train = split == "train"
    samples = stratified(data.splits[split].labels, COLUMNS * (3 if is_train else 1), components.seed)
    augment = copy.copy(components.augment)
    augment.mixup = augment.cutmix = 0
    batch = data.batch_on_cpu(split, samples, augment if is_train else None, components.seed)
    return list(zip(batch.images, as_text(batch.targets.numpy(), data.classes), strict=True))


def _refuse_broken_files(source: Source) -> None:
    splits = [images for images in source.splits().values() if isinstance(images, StoredImages)]
    if broken := [files.path(sample) for files in splits for sample in find_broken(files)]:
        raise UserError(
            f"{counted(len(broken), 'file')} cannot be read: {some(broken, 50)}. "
            "Fix or remove them, or set dataset.skip_broken=true."
        )
