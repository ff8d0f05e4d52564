"""Runs `python ARGUMENTS` for each list in a JSON file, and prints the exit statuses.

It imports the libraries once and forks, and takes whichever ddp-suite PYTHONPATH gives it.
"""

import copy
import gc
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import hydra
import matplotlib.figure  # noqa: F401
import scipy.stats  # noqa: F401
import torchvision  # noqa: F401
import yaml
from omegaconf import OmegaConf


def keep_shipped_files():
    """Hydra reads each of its files and the package's three times in every command."""
    load, kept = yaml.load, {}

    def load_once(stream, *arguments, **options):
        name = getattr(stream, "name", None)
        return copy.deepcopy(kept[name]) if name in kept else load(stream, *arguments, **options)

    code = Path(os.environ["PYTHONPATH"].partition(":")[0])
    for file in [*Path(hydra.__file__).parent.glob("conf/**/*.yaml"), *code.glob("conf/**/*.yaml")]:
        kept[str(file)] = OmegaConf.to_container(OmegaConf.load(file))
    yaml.load = load_once


def run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    keep_shipped_files()
    gc.freeze()  # Or each fork would walk through all that the libraries hold.
    statuses = []
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.get_context("fork").Process(target=run, args=(arguments,))
        process.start()
        process.join()
        statuses.append(process.exitcode)
    print(f"\n{json.dumps(statuses)}")
