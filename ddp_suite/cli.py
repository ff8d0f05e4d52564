"""The `ddp-suite` command. Each command's code is imported only when it runs, so `--help` needs no torch."""

import importlib
import os
import re
import sys
import textwrap
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ddp_suite.errors import JobError, UserError, suggest
from ddp_suite.jobs.config.errors import explaining_config_errors
from ddp_suite.jobs.config.search_path import options
from ddp_suite.jobs.process import Process
from ddp_suite.launch.importing import importing_for_good
from ddp_suite.runs.config import GROUPS
from ddp_suite.runs.credentials import hide_credentials
from ddp_suite.runs.environment import installed_version
from ddp_suite.runs.logs import columns, log, log_to_console


class _Command(NamedTuple):
    usage: str
    purpose: str
    on_every_rank: bool = True
    """Else rank 0 does it alone under a launcher, since the others would write the same files."""
    starts_ranks: bool = False


_TRAINED = "checkpoint=RUN_DIR_OR_FILE|model.pretrained=true|weights=FILE"
_COMMANDS = {
    "train": _Command(
        "[OVERRIDES] [--multirun]", "train, resume or sweep; the same as `python train.py`", starts_ranks=True
    ),
    "prepare": _Command("[OVERRIDES]", "download data and weights, check the files, build the cache"),
    "audit": _Command(
        "dataset.root=DIR [model.name=NAME] [OVERRIDES] [output=DIR] [overwrite=true]",
        "find near duplicates and likely wrong labels",
        starts_ranks=True,
    ),
    "evaluate": _Command(
        f"{_TRAINED} [split=train|val|test] [output=DIR] [batch_size=N] [overwrite=true] [trust=true] "
        "[model...=] [task...=] [dataset...=] [backend...=] [loader...=]",
        "score a checkpoint, class by class",
        starts_ranks=True,
    ),
    "predict": _Command(
        f"{_TRAINED} input=FILE_OR_DIR output=FILE.csv [runners_up=2] [batch_size=64] "
        "[skip_broken=true] [overwrite=true] [trust=true] [model...=] [backend...=]",
        "label images",
        on_every_rank=False,
    ),
    "export": _Command(
        f"{_TRAINED} output=FILE.onnx|FILE.safetensors [overwrite=true] [trust=true] [model...=]",
        "write a model that runs without this package",
        on_every_rank=False,
    ),
    "bench": _Command(
        "loader|sync|scaling [OVERRIDES]",
        "time the input pipeline, the sync or the scaling",
        starts_ranks=True,
    ),
    "verify": _Command(
        "[OVERRIDES]", "check that a job computes what a serial fp32 run on the CPU does", starts_ranks=True
    ),
    "report": _Command(
        "DIR... [output=DIR] [metric=val_NAME] [sweep.margin=0.01] [overwrite=true]",
        "one HTML page that compares runs or sweeps, or describes one run",
        on_every_rank=False,
    ),
    "upload": _Command(
        "DIR... [mlflow.tracking_uri=URI] [mlflow.experiment=NAME] [mlflow.register_as=NAME [trust=true]]",
        "send runs to MLflow, or register a finished run's model",
        on_every_rank=False,
    ),
    "doctor": _Command("", "say which backends work here, and what the others lack"),
}
_EXAMPLES = {
    "train": """\
python train.py                  # digits, offline, in seconds
python train.py backend=xpu_ccl model=resnet50 dataset=cifar10
python train.py dataset=folder dataset.root=~/photos trainer.time_budget=10m
python train.py --multirun model=resnet9,resnet18 optimizer.lr=0.01,0.1
python train.py resume=outputs/RUN
torchrun --nproc-per-node 2 train.py model=resnet18""",
    "prepare": "ddp-suite prepare dataset=folder dataset.root=photos",
    "audit": "ddp-suite audit dataset.root=photos output=audit",
    "evaluate": "ddp-suite evaluate checkpoint=outputs/RUN split=val",
    "predict": "ddp-suite predict checkpoint=outputs/RUN input=photos output=labels.csv",
    "export": "ddp-suite export checkpoint=outputs/RUN output=model.onnx",
    "bench": "ddp-suite bench loader dataset=folder dataset.root=photos model=resnet18",
    "verify": "ddp-suite verify model=resnet18 backend.precision=bf16",
    "report": "ddp-suite report outputs/RUN multirun/SWEEP output=report",
    "upload": "ddp-suite upload outputs/RUN mlflow.tracking_uri=sqlite:///mlflow.db",
    "doctor": "ddp-suite doctor",
}


def _help(command: str | None) -> str:
    def fill(text: str, title: str = "") -> str:
        indent = " " * len(title)
        return textwrap.fill(
            text, columns(), initial_indent=title, subsequent_indent=indent, break_on_hyphens=False
        )

    if command is None:
        listed = "\n".join(fill(entry.purpose, f"  {name:<10}") for name, entry in _COMMANDS.items())
        return f"Usage: ddp-suite COMMAND [--help]\n\n{listed}"
    usage, purpose, *_ = _COMMANDS[command]
    parts = [fill(f"ddp-suite {command} {usage}", "Usage: "), fill(f"{purpose[0].upper()}{purpose[1:]}.")]
    if command in ("train", "prepare", "audit", "bench", "verify"):
        groups = (
            fill(", ".join(options(group)), f"  {group:<11}")
            for group in (*GROUPS, "callbacks", "experiment")
        )
        parts.append("\n".join(["Pick options with GROUP=OPTION, and set any key with KEY=VALUE:", *groups]))
    parts.append(f"For example:\n{textwrap.indent(_EXAMPLES[command], '  ')}")
    if command == "train":
        parts.append(
            fill("`--cfg job` prints every key with its value; docs/configuration.md explains them.")
        )
    return "\n\n".join(parts)


def _command(arguments: list[str]) -> tuple[str | None, list[str]]:
    """With its own arguments. None if all that was asked for has been printed."""
    command, *rest = arguments or ["--help"]
    if command in ("-sc", "--shell-completion"):  # As the shell calls it. Hydra knows of no subcommands.
        os.environ["COMP_LINE"] = re.sub(r"^(\S+) +[a-z]+ ", r"\1 ", os.environ.get("COMP_LINE", ""))
        command = "train"
        rest = arguments
    if command == "--version":
        print(installed_version("ddp-suite"))
        return None, rest
    if command not in (*_COMMANDS, "--help", "-h"):
        hint = "To train, begin with `ddp-suite train`." if "=" in command else suggest(command, _COMMANDS)
        raise UserError(f"There is no command {hide_credentials(command)!r}. {hint}")
    if {"--help", "-h"} & {command, *rest}:
        print(_help(command if command in _COMMANDS else None))
        return None, rest
    return command, rest


def main(arguments: Sequence[str] | None = None) -> int:
    log_to_console()
    with closing(Process()) as process:
        try:
            command, rest = _command(list(sys.argv[1:] if arguments is None else arguments))
            if not command or not (_COMMANDS[command].on_every_rank or process.placement.is_leader):
                return 0
            sys.path.append(str(Path.cwd()))  # For the user's own modules.
            with explaining_config_errors(rest):
                with importing_for_good():
                    run = getattr(importlib.import_module(f"ddp_suite.jobs.commands.{command}"), command)
                return int(run(rest, process) if _COMMANDS[command].starts_ranks else run(rest))
        except JobError as error:
            if _is_unmet_follower(process):
                time.sleep(2)  # Rank 0 most likely has the same to say, and a launcher then ends the rest.
            log.error("%s", error)
            return error.exit_status
        except KeyboardInterrupt:
            return 130


def _is_unmet_follower(process: Process) -> bool:
    try:
        return not (process.placement.is_leader or process.rendezvous)
    except UserError:
        return False
