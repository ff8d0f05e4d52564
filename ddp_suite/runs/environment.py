"""What is needed to repeat a run, besides its config."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

_PACKAGES = (
    "ddp-suite",
    "torch",
    "torchvision",
    "numpy",
    "pillow",
    "hydra-core",
    "mlflow",
    "timm",
    "mpi4py",
    "intel-extension-for-pytorch",
    "oneccl_bind_pt",
)


def installed_version(package: str) -> str | None:
    """Read from the package's metadata, so without importing it."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def describe_environment(command: str, device_name: str) -> dict[str, Any]:
    commit = _git("rev-parse", "HEAD")
    changes = commit and _git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    return {
        "command": command,
        "working_folder": str(Path.cwd()),
        "git": {"commit": commit, "dirty": None if changes is None else bool(changes)},
        "python": platform.python_version(),
        "packages": {name: version for name in _PACKAGES if (version := installed_version(name))},
        "hardware": {
            "host": platform.node(),
            "system": platform.platform(),
            "processor": processor_name(),
            "cores": psutil.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
            "device": device_name,
        },
    }
