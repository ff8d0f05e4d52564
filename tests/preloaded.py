"""What the server that forks the tests' commands has ready, so that each need not do it again."""

import copy
import importlib
import pkgutil

import yaml

from ddp_suite.jobs import commands
from ddp_suite.jobs.config.composing import read_arguments
from ddp_suite.jobs.config.resolving import training_config
from ddp_suite.jobs.config.search_path import CONF
from ddp_suite.launch.importing import importing_for_good

_load, _loaded = yaml.load, {}


def load_shipped_files_once(stream, *arguments, **options):
    """Hydra reads each of its files and ours three times in every command."""
    name = str(getattr(stream, "name", ""))
    if not (name.startswith(str(CONF)) or "/hydra/conf/" in name):
        return _load(stream, *arguments, **options)
    if name not in _loaded:
        _loaded[name] = _load(stream, *arguments, **options)
    return copy.deepcopy(_loaded[name])


yaml.load = load_shipped_files_once
with importing_for_good():
    for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        importlib.import_module(module.name)
    for name in ("ddp_suite.cli", "kit", "torch.distributed.run"):
        importlib.import_module(name)
    # The parsers of overrides and interpolations get faster with what they have seen.
    typed = ["backend=cpu_gloo", "~callbacks.plots", "+dataset.a={b:1.5,c:[d.e,true]}", "hydra.run.dir=run"]
    training_config(read_arguments("train", typed).overrides)
