"""Costs that must grow no faster than the job, each measured at one size and at ten times that.

python benchmarks/growth.py [ROW...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from sides import python

from ddp_suite.callbacks import Callback
from ddp_suite.data import ArrayImages, Source
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Record, Result
from ddp_suite.training import Trainer

SMALL = ["backend=cpu_gloo", "backend.nproc=1", "model.width=2", "~callbacks.plots", "mlflow.enabled=false"]
NOISE = [*SMALL, "dataset._target_=growth.noise"]


def noise(classes: int = 2, val: int = 2) -> Source:
    def images(count: int) -> ArrayImages:
        pixels = np.random.default_rng(count).integers(0, 256, (count, 8, 8, 3), np.uint8)
        return ArrayImages(pixels, np.arange(count) % classes)

    return Source(range(classes), images(8), images(val))


class BytesWritten(Callback):
    def on_end(self, trainer: Trainer, result: Result) -> None:
        print("written", psutil.Process().io_counters().write_chars)


@dataclass
class SenderReads(Callback):
    """Adds that many records, and counts what MLflow's sender reads once it has sent them."""

    records: int

    def on_record(self, trainer: Trainer, record: Record) -> None:
        if record["kind"] != "epoch":
            return
        padding = Record(kind="system", step=trainer.step, epoch=1, time=0, elapsed=0, metrics={})
        for _ in range(self.records):
            RunFolder(trainer.folder).append_record(padding)
        (sender,) = (p for p in psutil.Process().parent().children() if "follower" in " ".join(p.cmdline()))  # type: ignore[union-attr]
        time.sleep(30)
        before = sender.io_counters().read_chars
        time.sleep(20)
        print("read", (sender.io_counters().read_chars - before) / 4)


def _train(folder: str, *overrides: str) -> str:
    return python("-m", "ddp_suite", "train", *overrides, folder=folder)


def _figure(output: str, word: str) -> float:
    return next(float(line.split()[1]) for line in output.splitlines() if line.startswith(f"{word} "))


def evaluation(folder: str, scale: int) -> float:
    """Peak MiB when 21,000 and 210,000 images of 21,000 classes are evaluated"""
    data = ["+dataset.classes=21000", f"+dataset.val={21000 * scale}"]
    _train(folder, *NOISE, *data, "trainer.epochs=1", "hydra.run.dir=out")
    return float(json.loads(Path(folder, "out/result.json").read_text())["peak_memory_mib"])


def epochs(folder: str, scale: int) -> float:
    """kB written for each of 100 and 1,000 epochs"""
    counting = "+callbacks.count._target_=growth.BytesWritten"
    return _figure(_train(folder, *NOISE, counting, f"trainer.epochs={100 * scale}"), "written") / 1e5 / scale


def sender(folder: str, scale: int) -> float:
    """kB that MLflow's sender reads in a round with nothing new, after 10,000 and 100,000 records"""
    counting = f"+callbacks.count={{_target_:growth.SenderReads,records:{10_000 * scale}}}"
    return _figure(_train(folder, *NOISE, counting, "trainer.epochs=1", "mlflow.enabled=true"), "read") / 1e3


def sweep(folder: str, scale: int) -> float:
    """ms of processor time for each of 20 and 200 jobs of a sweep that have already finished"""
    command = ["-m", *NOISE, "trainer.epochs=1", f"seed=range({20 * scale})", "hydra.sweep.dir=sweep"]
    _train(folder, *command)
    before = os.times()
    _train(folder, *command)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return 1000 * seconds / (20 * scale)


def cache(folder: str, scale: int) -> float:
    """MB of cache after 1 and 10 values of dataset.split_seed"""
    for number in range(200):
        (place := Path(folder, "photos", str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 64), (number, 0, 0)).save(place / f"{number}.png")
    job = ["dataset=folder", "dataset.root=photos", "loader.cache_dir=cache", "trainer.max_steps=1"]
    _train(folder, "-m", *SMALL, *job, f"dataset.split_seed=range({scale})")
    return sum(file.stat().st_size for file in Path(folder, "cache").iterdir()) / 1e6


def table(folder: str, scale: int) -> float:
    """Peak MiB to refuse a label table of 10 and 100 MB of commas"""
    Path(folder, "labels.csv").write_text("," * (10_000_000 * scale))
    command = [sys.executable, "-m", "ddp_suite", "prepare", "dataset=folder", "dataset.root=."]
    run, peak = psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL), 0
    while run.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, run.memory_info().rss)
        time.sleep(0.002)
    if run.returncode != 2:
        sys.exit(f"The table was not refused: status {run.returncode}.")
    return peak / 2**20


ROWS: dict[str, Callable[[str, int], float]] = {
    row.__name__: row for row in (evaluation, epochs, sender, sweep, cache, table)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all: {', '.join(ROWS)}")
    for name in parser.parse_args().rows or ROWS:
        figures = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                figures.append(ROWS[name](folder, scale))
        print(f"{ROWS[name].__doc__}: {figures[0]:,.1f} and {figures[1]:,.1f}", flush=True)


if __name__ == "__main__":
    main()
