"""Running each side of a comparison as its own command, and printing the ratio."""

import functools
import json
import os
import re
import socket
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT, TimeoutExpired
from typing import Any

import psutil

HERE = Path(__file__).resolve().parent
Speed = Callable[[], float]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Failed(Exception):
    """A side's command, with its output."""


def python(*arguments: object, folder: str | None = None, seconds: float = 3600) -> str:
    command = [sys.executable, *map(str, arguments)]
    paths = filter(None, [str(HERE), os.environ.get("PYTHONPATH")])  # For the `_target_`s in this folder.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with psutil.Popen(command, cwd=folder, env=environment, stdout=PIPE, stderr=STDOUT, text=True) as process:
        try:
            output = str(process.communicate(timeout=seconds)[0])
        except TimeoutExpired:
            for member in (*process.children(recursive=True), process):  # Ranks and workers would run on.
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            raise Failed(f"It did not end within {seconds:.0f} s.") from None
    if process.returncode:
        raise Failed(f"{command} failed:\n{output}")
    return output


def ddp_suite(command: str, *overrides: str, seconds: float = 3600) -> Any:
    """What the command leaves in its result.json or bench.json."""
    with tempfile.TemporaryDirectory() as folder:
        python(
            "-m",
            "ddp_suite",
            *command.split(),
            *overrides,
            "hydra.run.dir=out",
            folder=folder,
            seconds=seconds,
        )
        return json.loads(
            Path(folder, "out", "result.json" if command == "train" else "bench.json").read_text()
        )


def ours(*overrides: str) -> Speed:
    return lambda: float(ddp_suite("train", *overrides)["images_per_second"])


def script(name: str, *arguments: object, ranks: int = 0, seconds: float = 3600) -> float:
    """The speed that a peer prints. With `ranks` it runs under torchrun."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    output = python(
        *[*torchrun, f"--master-port={free_port()}"] * (ranks > 0), HERE / name, *arguments, seconds=seconds
    )
    return float(re.findall(r"images/s (\S+)", output)[-1])


def at_best(speed: Callable[..., float], *choices: Sequence[object]) -> Speed:
    """The first call tries each argument's choices in turn and counts the best. Later calls keep to it."""
    best: list[tuple[object, ...]] = []

    def run() -> float:
        if best:
            return speed(*best[0])
        chosen, tried = tuple(values[0] for values in choices), functools.cache(speed)
        for place, values in enumerate(choices):
            candidates = [(*chosen[:place], value, *chosen[place + 1 :]) for value in values]
            chosen = max(candidates, key=lambda arguments: tried(*arguments))
        best.append(chosen)
        return tried(*chosen)

    return run


def in_turn(rounds: int, **sides: Speed) -> dict[str, list[float]]:
    """Every side runs once in each round, so a slow spell of the machine hits both sides of a pair."""
    speeds = [[speed() for speed in sides.values()] for _ in range(rounds)]
    return dict(zip(sides, map(list, zip(*speeds, strict=True)), strict=True))


def report(
    title: str, first: Sequence[float], second: Sequence[float], target: float = 0, unit: str = "images/s"
) -> None:
    ratios = [one / other for one, other in zip(first, second, strict=True)]
    median = statistics.median(ratios)
    verdict = f"; target {target:g}x {'met' if median >= target else 'NOT MET'}" if target else ""
    medians = statistics.median(first), statistics.median(second)
    sides = " against ".join(f"{side:,.{int(min(medians) < 100)}f}" for side in medians) + f" {unit}"
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} pairs"
    print(f"{title}: {median:.2f}x ({spread}); {sides}{verdict}", flush=True)
