"""Times two programs in turn and prints the ratio of their speeds. Run it with nothing else running.

python benchmarks/compare.py plain --cifar10 DATA
"""

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HERE = Path(__file__).parent
Speed = Callable[[], float]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def run(*command: object, folder: str | None = None) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def ours(*overrides: str) -> Speed:
    def speed() -> float:
        with tempfile.TemporaryDirectory() as folder:
            run(sys.executable, HERE.parent / "train.py", *overrides, "hydra.run.dir=run", folder=folder)
            return float(json.loads(Path(folder, "run/result.json").read_text())["images_per_second"])

    return speed


def compare(title: str, first: Speed, second: Speed, pairs: int) -> None:
    speeds = [(first(), second()) for _ in range(pairs)]
    ratios = [one / other for one, other in speeds]
    medians = " against ".join(f"{statistics.median(side):,.0f}" for side in zip(*speeds, strict=True))
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{title}: {statistics.median(ratios):.3f}x ({spread}); {medians} images/s")


def against_plain(options: argparse.Namespace) -> None:
    def plain() -> float:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        script = [HERE / "plain_ddp.py", options.cifar10, "--steps=12", f"--workers={options.workers}"]
        return float(
            run(*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *script).split()[-1]
        )

    job = ["model=resnet50", "dataset=cifar10", f"dataset.root={options.cifar10}", "backend.nproc=2"]
    job += ["dataset.max_images=1536", "dataset.val_fraction=0"]
    compare("ResNet-50 against plain DDP", ours(*job, "trainer.max_steps=12"), plain, options.pairs)


def exact_against_ddp(options: argparse.Namespace) -> None:
    job = ["model=resnet18", "dataset=cifar10", f"dataset.root={options.cifar10}", "backend.nproc=2"]
    job += ["backend.threads=1", "trainer.batch_size=512", "trainer.micro_batch_size=128"]
    job += ["dataset.max_images=3072", "dataset.val_fraction=0", "trainer.epochs=1", "mlflow.enabled=false"]
    compare(
        "sync=exact against sync=ddp", ours(*job, "sync=exact", "sync.shards=4"), ours(*job), options.pairs
    )


@contextmanager
def slow_mlflow_server(delay: float) -> Iterator[str]:
    """A real server, behind a relay that holds back every request."""
    port = free_port()

    def copy(source: socket.socket, target: socket.socket, pause: float) -> None:
        with suppress(OSError):
            while content := source.recv(1 << 20):
                time.sleep(pause)
                target.sendall(content)
            target.shutdown(socket.SHUT_WR)

    def relay(listener: socket.socket) -> None:
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                for ends in ((client, server, delay), (server, client, 0)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "mlflow",
            "server",
            "--host=127.0.0.1",
            f"--port={port}",
            "--workers=1",
        ]
        environment = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        server = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | environment,
            stderr=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            for _ in range(240):
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(0.5)
            threading.Thread(target=relay, args=(listener,), daemon=True).start()
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def slow_server_against_none(options: argparse.Namespace) -> None:
    job = ["dataset=cifar10", f"dataset.root={options.cifar10}", "trainer.epochs=1"]
    job += ["backend.nproc=1", "backend.threads=1", "dataset.max_images=30000", "mlflow.wait_seconds=0"]
    with slow_mlflow_server(delay=0.5) as uri:
        tracked, untracked = ours(*job, f"mlflow.tracking_uri={uri}"), ours(*job, "mlflow.enabled=false")
        compare("A slow MLflow server against no tracking", tracked, untracked, options.pairs)


def sweep_against_commands(options: argparse.Namespace) -> None:
    """What a one-step job costs, as a command of its own and as one more job of a sweep."""

    def seconds(*arguments: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            run(sys.executable, HERE.parent / "train.py", "trainer.max_steps=1", *arguments, folder=folder)
            return time.perf_counter() - start

    pairs = [(seconds(), seconds("-m", "seed=range(7)")) for _ in range(options.pairs)]
    alone = statistics.median(one for one, _ in pairs)
    more = statistics.median((seven - one) / 6 for one, seven in pairs)
    print(f"A one-step job: {alone:.1f} s as a command, {more:.1f} s as one more job of a sweep")


def main() -> None:
    rows = {
        "plain": against_plain,
        "exact": exact_against_ddp,
        "mlflow": slow_server_against_none,
        "startup": sweep_against_commands,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=rows)
    parser.add_argument("--cifar10", type=lambda text: Path(text).resolve(), default="data")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=0, help="the plain script's, per rank")
    options = parser.parse_args()
    for row in options.rows:
        rows[row](options)


if __name__ == "__main__":
    main()
