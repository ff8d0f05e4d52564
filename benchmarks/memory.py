"""What ranks share, whether memory grows, and how starting scales with the number of files."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image
from sides import python


def shared_and_flat(data: Path) -> None:
    """PSS charges each process its share of a page, so its sum over the ranks counts a shared page once."""
    job = ["dataset=tiny_imagenet", f"dataset.root={data}", "dataset.max_images=5000", "model.width=4"]
    job += ["backend.nproc=2", "trainer.epochs=10", "loader.cache=true", "loader.cache_dir=cache"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ddp_suite", "train", *job, "hydra.run.dir=out"]
        run, held, seen = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL), 0, 0
        while run.poll() is None:
            with suppress(psutil.Error):
                family = psutil.Process(run.pid).children(recursive=True)
                maps = [m for member in family for m in member.memory_maps() if m.path.endswith(".pixels")]
                seen, held = max((seen, held), (sum(m.rss for m in maps), sum(m.pss for m in maps)))
            time.sleep(0.5)
        size = sum(file.stat().st_size for file in Path(folder).glob("cache/*.pixels"))
        records = map(json.loads, Path(folder, "out/metrics.jsonl").read_text().splitlines())
        peaks = [record["metrics"]["peak_memory_mib"] for record in records if record["kind"] == "epoch"]
    print(
        f"Two ranks touch {seen / size:.2f} and hold {held / size:.2f} copies of a {size / 1e6:.0f} MB cache"
    )
    print(f"Peak memory by epoch, MiB: {', '.join(f'{peak:.0f}' for peak in peaks)}")


def listing() -> None:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        files, made = Path(folder, "files"), 0
        for count in (1_000, 100_000, 1_000_000):
            for number in range(made, count):
                path = files / str(number % 1000) / f"{number}.png"
                if number < 1000:
                    path.parent.mkdir(parents=True)
                    Image.new("RGB", (8, 8), (number % 256, 0, 0)).save(path)
                else:
                    os.link(path.with_name(f"{number % 1000}.png"), path)
            job = ["dataset=folder", f"dataset.root={files}", "dataset.val_fraction=0", "loader.cache=false"]
            job += ["backend.nproc=2", "trainer.max_steps=1", "mlflow.enabled=false", "~callbacks.plots"]
            made, start = count, time.perf_counter()
            python("-m", "ddp_suite", "train", *job, folder=folder)
            seconds[count] = time.perf_counter() - start
    listed = ", ".join(f"{taken:.1f} s for {count:,} files" for count, taken in seconds.items())
    print(f"Listing and one step: {listed}")


def report_all(data: Path) -> None:
    shared_and_flat(data)
    listing()
