"""ResNet-50 at 224 px from JPEGs on one GPU, by setting, beside timm and the plain script. It needs no data.

    python benchmarks/one_gpu.py [OVERRIDE...]

The overrides go to each of our rows. A row that fails is noted, and the others go on until the time is up.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sides import Failed, ddp_suite, script

from ddp_suite.backends import auto
from ddp_suite.data.workers import AHEAD
from ddp_suite.launch.cores import allowed_cpus, core_count
from ddp_suite.runs.environment import processor_name

Row = dict[str, Any]
Measure = Callable[[float], Row]
"""Is given the seconds that it may take."""
PHOTOS = 1000
FEWEST_SECONDS = 15


def write_photos(root: Path, count: int) -> None:
    """Of ImageNet's usual shape and about its 110 kB. Beyond the first thousand they are links."""

    def write(number: int) -> None:
        generator = np.random.default_rng(number)
        coarse = Image.fromarray(generator.integers(0, 256, (36, 48, 3), np.uint8)).resize((500, 375))
        grain = generator.integers(-16, 17, (375, 500, 1))
        first, *links = (root / str(number % 10) / f"{own}.jpg" for own in range(number, count, PHOTOS))
        first.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.asarray(coarse) + grain).clip(0, 255).astype(np.uint8)).save(first, quality=92)
        for link in links:
            link.hardlink_to(first)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, range(min(count, PHOTOS))))


def rows(root: Path, options: argparse.Namespace) -> dict[str, Measure]:
    """Compiling comes last, as it takes minutes. ImageNet would not fit the cache, so that is off."""
    job = ["model=resnet50", "dataset=folder", f"dataset.root={root}", "dataset.image_size=224"]
    job += ["dataset.val_fraction=0", "dataset.duplicates=keep", "augment=resized_crop", "loader.cache=false"]
    job += [f"trainer.batch_size={options.batch_size}", "optimizer.lr=0.01", "backend.nproc=1"]
    job += ["mlflow.enabled=false", "~callbacks.plots", *options.overrides]

    def steps(overrides: str, seconds: float) -> Row:
        window = f"bench.seconds={options.steps / 20}"
        found = ddp_suite("bench scaling", *job, window, *overrides.split(), seconds=seconds)
        (row,) = found["tables"]["scaling"]
        share = row["data_ms"] / row["step_ms"]
        return {
            "images_per_second": row["images_per_second"],
            "data_share": share,
            "backend": found["backend"],
        }

    def whole_run(seconds: float) -> Row:
        result = ddp_suite("train", *job, "trainer.epochs=1", seconds=seconds)
        share = result["seconds"]["data"] / sum(result["seconds"][key] for key in ("data", "compute", "sync"))
        return {key: result[key] for key in ("images_per_second", "peak_memory_mib")} | {"data_share": share}

    def peer(name: str, workers: int, seconds: float) -> Row:
        work = ["resnet50_224", root, f"--batch-size={options.batch_size}", f"--steps={options.steps}"]
        work += [f"--workers={workers}", *["--bf16"] * has_bf16()]
        return {"images_per_second": script(f"{name}_ddp.py", *work, ranks=1, seconds=seconds)}

    def ours(*settings: str) -> dict[str, Measure]:
        return {setting or "defaults": partial(steps, setting) for setting in settings}

    most = most_workers()
    return {
        **ours(""),
        f"plain script, {most} workers": partial(peer, "plain", most),
        f"timm, {most} workers": partial(peer, "timm", most),
        **ours("backend.precision=fp16", f"loader.workers={most}", "loader.copy_stream=true"),
        "defaults, as a whole run": whole_run,
        **ours(f"loader.workers={core_count() // 2}", "backend.precision=fp32"),
        **ours("backend.compile=true", "backend.compile=reduce-overhead"),
    }


def most_workers() -> int:
    return max(1, min(32, len(allowed_cpus()) - 1))


def device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_bf16() -> bool:
    return auto().hardware.has_native_bf16(device())


def measured(measure: Measure, seconds: float) -> Row:
    started = time.monotonic()
    try:
        row = measure(seconds) if seconds >= FEWEST_SECONDS else {"error": "No time was left."}
    except Failed as error:
        row = {"error": str(error).strip()}
    return row | {"seconds": round(time.monotonic() - started)}


def line(name: str, row: Row) -> str:
    if "error" in row:
        lines = row["error"].splitlines()
        return f"{name:34} {next((own for own in lines[::-1] if 'Error:' in own), lines[-1])[:70]}"
    share = f"{row['data_share']:.0%}" if "data_share" in row else ""
    return f"{name:34} {row['images_per_second']:9,.1f} {share:>6} {row['seconds']:8}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=60, help="that a peer is timed for")
    parser.add_argument("--minutes", type=float, default=7.75)
    parser.add_argument("--output", type=Path, default=Path("outputs/one_gpu.json"))
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    machine = {"device": auto().hardware.name(device()), "cpu": processor_name(), "cores": core_count()}
    record: Row = machine | {"torch": torch.__version__, "batch_size": options.batch_size, "rows": {}}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    print(f"{machine['device']} and {core_count()} cores\n{'':34} {'images/s':>9} {'data':>6} {'seconds':>8}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        batches = options.steps + (AHEAD + 1) * most_workers()
        write_photos(Path(folder, "photos"), options.batch_size * batches)
        for name, measure in rows(Path(folder, "photos"), options).items():
            # A hang may not take all of the others' time.
            record["rows"][name] = measured(measure, min(240, deadline - time.monotonic()))
            print(line(name, record["rows"][name]), flush=True)
            options.output.write_text(json.dumps(record, indent=2))
    print(f"Figures and errors: {options.output}")


if __name__ == "__main__":
    main()
