"""`ddp-suite prepare`: all that needs a network or a long first pass, ahead of the job."""

from ddp_suite.data.cache import find_broken
from ddp_suite.data.images import FileImages
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.building.data import data_builder
from ddp_suite.jobs.building.recipe import build_recipe
from ddp_suite.jobs.config.arguments import tidy
from ddp_suite.jobs.config.composing import training_config
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log


def prepare(typed: list[str]) -> int:
    """The backend is not checked: a login node seldom has the job's devices."""
    arguments = tidy("prepare", typed)
    config = training_config(arguments.overrides)
    data = data_builder(config)
    source = data.training_source()
    splits = source.splits().values()
    unchecked = [
        images for images in splits if isinstance(images, FileImages) and not data.settings.skip_broken
    ]
    if broken := [files.path(sample) for files in unchecked for sample in find_broken(files)]:
        raise UserError(
            f"{len(broken)} file{'s' * (len(broken) > 1)} cannot be read: {some(broken, 50)}. "
            "Fix or remove them, or set dataset.skip_broken=true."
        )
    dataset = build_recipe(Job("train", config, "", arguments.command), 1, source).dataset
    for name, images in dataset.splits.items():
        how = "read from files" if isinstance(images, FileImages) else "in memory"
        how = "cached" if dataset.is_cached(name) else how
        log.info("%s: %s images, %s", name, f"{len(images):,}", how)
    log.info("Ready: %d classes at %d px.", len(dataset.classes), dataset.preprocessing.size)
    return 0
