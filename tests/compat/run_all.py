"""Runs `python ARGUMENTS` for each list in a JSON file, and prints the exit statuses.

It imports the libraries once and forks, and takes whichever ddp-suite PYTHONPATH gives it.
"""

import json
import multiprocessing
import runpy
import sys
from pathlib import Path

import hydra  # noqa: F401
import matplotlib.figure  # noqa: F401
import scipy.stats  # noqa: F401
import torchvision  # noqa: F401


def run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    statuses = []
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.get_context("fork").Process(target=run, args=(arguments,))
        process.start()
        process.join()
        statuses.append(process.exitcode)
    print(f"\n{json.dumps(statuses)}")
