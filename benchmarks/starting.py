"""The data's part of a first and a second start: listing, identifying and cutting many small files.

python benchmarks/starting.py FOLDER COUNT [OTHER_CHECKOUT]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

_START = """
import resource, sys, time
from ddp_suite import data
from ddp_suite.data.builder import DataBuilder, DatasetSettings, LoaderSettings
began = time.perf_counter()
loader = LoaderSettings(cache=sys.argv[3] == "cached", cache_dir=sys.argv[2])
builder = DataBuilder(lambda _: data.folder(sys.argv[1]), "x", DatasetSettings(), loader)
source = builder.training_source()
prepared = builder.prepare(source, builder.preprocessing(source, None))
prepared.fingerprint, getattr(prepared, "content_fingerprint", None)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def write_files(root: Path, count: int) -> None:
    """JPEGs of 32 px. Each has its number after its end, so that none is a copy."""
    root.mkdir(parents=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(root / "a.jpg")
    content = (root / "a.jpg").read_bytes()
    (root / "a.jpg").unlink()
    for number in range(count):
        (folder := root / f"class{number % 10}").mkdir(exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(content + b"%d" % number)
    time.sleep(2)  # Newer files are read at every start.


def start(checkout: Path, root: Path, cache: Path, mode: str) -> tuple[float, float]:
    """Seconds, and peak MiB."""
    command = [sys.executable, "-c", _START, str(root), str(cache), mode]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=True)
    seconds, memory = map(float, done.stdout.split())
    return seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("count", type=int)
    parser.add_argument("other", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", default=["uncached", "cached"])
    given = parser.parse_args()
    if not (root := given.folder.absolute() / str(given.count)).exists():
        write_files(root, given.count)
    checkouts = [Path(__file__).absolute().parents[1], *([given.other.absolute()] if given.other else [])]
    for mode in given.modes:
        found: dict[tuple[Path, str], list[tuple[float, float]]] = {}
        for checkout in checkouts * given.rounds:
            shutil.rmtree(cache := root.with_name("cache"), ignore_errors=True)
            for which in ("first", "second"):
                found.setdefault((checkout, which), []).append(start(checkout, root, cache, mode))
        for (checkout, which), runs in found.items():
            seconds, memory = zip(*runs, strict=True)
            spread = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
            print(f"{checkout}, {mode}, {which} start: {spread}, {max(memory):.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
