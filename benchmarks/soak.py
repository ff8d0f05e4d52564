"""Kills one run over and over, and checks that it still ends on the bits of an unbroken run.

Each kill goes to a random process of the run, at a random moment, and the run goes on with a random
number of ranks.

    python benchmarks/soak.py --kills 100
"""

import argparse
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]
JOB = [
    *("backend=cpu_gloo", "sync=exact", "sync.shards=12", "augment=mixup", "augment.flip=false"),
    *(
        "callbacks=ema",
        "trainer.batch_size=96",
        "trainer.clip_grad_norm=1",
        "trainer.checkpoint_every_steps=2",
    ),
    *("trainer.log_every_steps=5", "mlflow.enabled=false", "resume=auto"),
]


def fingerprint(folder: Path) -> str:
    """Of both checkpoints' weights and of every recorded figure that is not a time or a size."""
    digest = hashlib.sha256()
    for name in ("last", "best"):
        for value in torch.load(folder / f"checkpoints/{name}.pt")["model"].values():
            digest.update(value.numpy().tobytes())
    for record in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        metrics = record["metrics"] | {"images_per_second": None, "peak_memory_mib": None}
        digest.update(repr((record["kind"], record["step"], metrics)).encode())
    return digest.hexdigest()[:16]


def kill_once(command: list[str], generator: random.Random) -> str:
    """Returns what was done. Most kills wait for the ranks, or they would all hit Python's start-up."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    output, is_early = "", generator.random() < 0.1
    while not is_early and "Folder:" not in output and (line := process.stdout.readline()):
        output += line
    time.sleep(generator.uniform(0, 5 if is_early else 1))
    if process.poll() is not None:
        sys.exit(
            f"The run ended by itself, with status {process.returncode}:\n{output}{process.stdout.read()}"
        )
    parent = psutil.Process(process.pid)
    family = [parent, *parent.children(recursive=True)]
    victim, number = generator.choice(family), generator.choice([signal.SIGKILL] * 4 + [signal.SIGTERM])
    try:
        os.kill(victim.pid, number)
        process.communicate(timeout=20)  # Ends once no process of the run holds the pipe.
    except (ProcessLookupError, subprocess.TimeoutExpired):
        if victim.pid == process.pid or "Folder:" in output:
            for member in family:
                with suppress(psutil.Error):
                    member.kill()
            sys.exit(f"The run outlived {number.name} to process {family.index(victim)} of {len(family)}.")
        process.kill()  # The victim was a short-lived helper of the start-up, such as git.
        process.communicate(timeout=20)
    return f"{number.name} to {'the parent' if victim == parent else 'a child'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=60, help="enough to outlast the kills")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator, done = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")

        def command(folder: Path, ranks: int) -> list[str]:
            return [
                *TRAIN,
                *JOB,
                f"trainer.epochs={options.epochs}",
                f"hydra.run.dir={folder}",
                f"backend.nproc={ranks}",
            ]

        for number in range(1, options.kills + 1):
            done[what := kill_once(command(killed, generator.randint(1, 4)), generator)] += 1
            print(f"{number}: {what}", flush=True)
        for folder, ranks in ((killed, 2), (unbroken, 1)):
            subprocess.run(command(folder, ranks), check=True, stdout=subprocess.DEVNULL, timeout=3600)
        result = json.loads((killed / "result.json").read_text())
        steps = set(result["resumed_at_steps"])
        print(f"{dict(done)}\nResumed from {len(steps)} steps, up to {max(steps)} of {result['steps']}.")
        print(f"killed {fingerprint(killed)}, unbroken {fingerprint(unbroken)}")
        sys.exit(fingerprint(killed) != fingerprint(unbroken))


if __name__ == "__main__":
    main()
