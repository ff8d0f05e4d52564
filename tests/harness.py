"""Running ddp-suite's commands as real processes."""

import hashlib
import itertools
import json
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

TESTS = Path(__file__).parent
REPOSITORY = TESTS.parent
BIN = Path(sys.executable).parent
TRAIN = [sys.executable, str(REPOSITORY / "train.py")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MPIEXEC = [*shlex.split(os.environ.get("DDP_SUITE_TEST_MPIEXEC", str(BIN / "mpiexec"))), "-n", "2"]
needs_mpi = pytest.mark.skipif(not shutil.which(MPIEXEC[0]), reason="there is no mpiexec")

QUIET = ["mlflow.enabled=false", "~callbacks.plots"]
# 50 training images of 8 px in 3 classes: 4 steps an epoch, the last of 2 images.
TINY = [
    *QUIET,
    "backend=cpu_gloo",
    "backend.nproc=1",
    "backend.precision=fp32",
    "dataset._target_=kit.patterns",
    "trainer.batch_size=16",
    "trainer.epochs=2",
]
PLAIN_NET = ["model=mnist_cnn", "model._target_=kit.PlainNet"]
needs_simulated_gpu = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot have a device that is written in Python",
)
SIMULATED_CUDA = ["backend=cuda_nccl", "backend._target_=simulated.CudaNccl", "backend.nproc=2"]
SIMULATED_XPU = ["backend=xpu_ccl", "backend._target_=simulated.XpuCcl", "backend.nproc=2"]

# Commands are forked from a server that has imported torch, which saves each of them some seconds.
_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["preloaded"])
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Threads that spin would take the cores of the tests beside them.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))


def _run_module(arguments, folder, environment, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment.get("PYTHONPATH", "").split(os.pathsep)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")


@dataclass
class Done:
    status: int
    output: str


class Command:
    def __init__(self, process, log):
        self.process, self.pid, self.log = process, process.pid, log

    @property
    def output(self):
        return self.log.read_text(errors="replace") if self.log.is_file() else ""

    @property
    def status(self):
        return self.process.poll() if isinstance(self.process, subprocess.Popen) else self.process.exitcode

    def family(self):
        with suppress(psutil.Error):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def wait(self, status=0, seconds=240):
        """`status` is the one expected, or None for any."""
        wait_until(lambda: self.status is not None, seconds, lambda: self.output)
        assert status in (None, self.status), f"exit status {self.status}:\n{self.output}"
        return Done(self.status, self.output)

    def wait_for(self, condition, seconds=120, pause=0.02):
        wait_until(lambda: condition() or self.status is not None, seconds, lambda: self.output, pause)
        assert condition(), self.output

    def kill(self):
        if self.status is None:
            for pid in [*(process.pid for process in self.family()), self.pid]:
                with suppress(ProcessLookupError):  # It may have just ended by itself.
                    os.kill(pid, signal.SIGKILL)


class Shell:
    """A working folder, and the commands started in it."""

    def __init__(self, folder):
        self.folder, self._commands, self._numbers = folder, [], itertools.count()
        # Each new interpreter would compile the package, and tables would follow the terminal's width.
        unwanted = ("MLFLOW_", "PYTHONDONTWRITEBYTECODE", "COLUMNS")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(unwanted)}
        self.environment = inherited | {
            "XDG_CACHE_HOME": str(folder / "cache"),
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def _log(self):
        return self.folder / f".command-{next(self._numbers)}.log"

    def start(self, *arguments, env=None, module="ddp_suite", log=None):
        """As `python -m MODULE`, but forked."""
        log, arguments = log or self._log(), [module, *map(str, arguments)]
        process = _forking.Process(
            target=_run_module, args=(arguments, self.folder, self.environment | (env or {}), log)
        )
        process.start()
        self._commands.append(Command(process, log))
        return self._commands[-1]

    def torchrun(self, *arguments, options=()):
        """A script on two ranks, which torchrun forks too."""
        forking = ["--nproc-per-node=2", "--run-path", "--start-method=fork"]
        return self.start(*forking, *on_loopback(), *options, *arguments, module=TORCHRUN[-1])

    def spawn(self, *command, env=None, cwd=None):
        """Any program, in a new interpreter."""
        log = self._log()
        with log.open("ab") as file:
            process = subprocess.Popen(
                [str(part) for part in command],
                cwd=cwd or self.folder,
                env=self.environment | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._commands.append(Command(process, log))
        return self._commands[-1]

    def run(self, *arguments, status=0, env=None):
        return self.start(*arguments, env=env).wait(status)

    def train(self, *overrides, into="run", status=0, env=None):
        done = self.run("train", *overrides, f"hydra.run.dir={into}", status=status, env=env)
        return Run(self.folder / into, done.output)

    def resume(self, run, *overrides, status=0):
        return Run(run.path, self.run("train", f"resume={run.path}", *overrides, status=status).output)

    def sweep(self, *overrides, into="sweep", status=0):
        done = self.run("train", "-m", *overrides, f"hydra.sweep.dir={into}", status=status)
        return runs_in(self.folder / into, done.output)

    def refuse(self, *arguments, env=None):
        """The message of a command that must be refused as bad input."""
        output = self.run(*arguments, status=2, env=env).output
        assert "Traceback" not in output
        return output

    def close(self):
        for command in self._commands:
            command.kill()


@dataclass
class Run:
    path: Path
    output: str = ""

    @property
    def result(self):
        def reject(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads((self.path / "result.json").read_text(), parse_constant=reject)

    @property
    def warnings(self):
        """But for the one that a run of a few steps may earn."""
        return [line for line in self.output.splitlines() if "Warning" in line and " chance " not in line]

    def records(self, kind=None):
        lines = (self.path / "metrics.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if kind in (None, record["kind"])]

    def checkpoint(self, name="last"):
        return torch.load(self.path / "checkpoints" / f"{name}.pt")

    def weights(self, name="last"):
        return self.checkpoint(name)["model"]

    def bits(self):
        """One hash of both checkpoints' weights and of every figure that is not a time or a size."""
        digest = hashlib.sha256()
        for name in ("last", "best"):
            for key, value in self.weights(name).items():
                digest.update(key.encode() + value.numpy().tobytes())
        for record in self.records():
            metrics = {
                k: v
                for k, v in record["metrics"].items()
                if k not in ("images_per_second", "peak_memory_mib")
            }
            digest.update(repr((record["kind"], record["step"], metrics)).encode())
        digest.update(repr([self.result[key] for key in ("train", "val", "test", "history")]).encode())
        return digest.hexdigest()


def runs_in(folder, output=""):
    files = sorted(folder.glob("*/result.json"), key=lambda file: (len(file.parent.name), file))
    return [Run(file.parent, output) for file in files]


class ByHand:
    """Ranks started one by one with torchrun's variables, each in a working folder of its own."""

    def __init__(self, folder, size):
        self.shells = [Shell(folder / f"host{rank}") for rank in range(size)]
        self.port = free_port()
        for shell in self.shells:
            shell.folder.mkdir()

    def start(self, rank, *arguments, env=None, command="train"):
        size = len(self.shells)
        place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port} | (env or {})
        return self.shells[rank].start(
            command, *arguments, env={k: str(v) for k, v in place.items() if v is not None}
        )

    def start_all(self, *arguments, env=None):
        return [self.start(rank, *arguments, env=env) for rank in range(len(self.shells))]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def examples(page):
    """The manual's examples that begin with their file's name."""
    return dict(re.findall(r"(?s)```(?:python|yaml)\n# (\S+)\n(.*?)```", (REPOSITORY / page).read_text()))


def wait_until(condition, seconds=60, explain=str, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"nothing after {seconds} s:\n{explain()}"
        time.sleep(pause)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_loopback():
    """torchrun's options for a free port."""
    return ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def trouble(action, step, rank=0):
    """Overrides that make one rank do something after a step, once per working folder."""
    return [f"+callbacks.trouble={{_target_:kit.Trouble,action:{action},step:{step},rank:{rank}}}"]


def assert_same_weights(found, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(found), dict(expected), rtol=tolerance, atol=tolerance)
