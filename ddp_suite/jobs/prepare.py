"""`ddp-suite prepare`: all that needs a network or a long first pass, ahead of the job."""

from pathlib import Path

from ddp_suite.data.cache import find_broken
from ddp_suite.data.images import FileImages
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.arguments import Arguments
from ddp_suite.jobs.build_data import DataBuilder
from ddp_suite.jobs.build_recipe import build_recipe
from ddp_suite.jobs.composing import compose, plain, with_absolute_paths, without_recipe_leftovers
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log


def prepare(arguments: Arguments) -> int:
    """The backend is not checked: a login node seldom has the job's devices."""
    config = without_recipe_leftovers(plain(compose(arguments.overrides)), arguments.overrides)
    config = with_absolute_paths(config, Path.cwd())
    data = DataBuilder(config)
    splits = data.cut(data.read()).splits().values()
    unchecked = [
        images for images in splits if isinstance(images, FileImages) and not data.settings.skip_broken
    ]
    if broken := [files.path(sample) for files in unchecked for sample in find_broken(files)]:
        raise UserError(
            f"{len(broken)} files cannot be read: {some(broken, 50)}. "
            "Fix or remove them, or set dataset.skip_broken=true."
        )
    dataset = build_recipe(Job("train", config, "", arguments.command), ranks=1).dataset
    for name, images in dataset.splits.items():
        how = {"CachedImages": "cached", "FileImages": "read from files"}.get(
            type(images).__name__, "in memory"
        )
        log.info("%s: %s images, %s", name, f"{len(images):,}", how)
    log.info("Ready: %d classes at %d px.", len(dataset.classes), dataset.preprocessing.size)
    return 0
