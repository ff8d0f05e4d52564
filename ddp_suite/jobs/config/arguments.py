"""Tidying a command line, so that Hydra accepts what a shell user types."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.search_path import add_config_folder
from ddp_suite.runs.config import hide_credentials
from ddp_suite.tracking.destination import URI_VARIABLE

_PATH_KEYS = frozenset(
    [
        "dataset.root",
        "dataset.labels",
        "loader.cache_dir",
        "resume",
        "weights",
        "checkpoint",
        "input",
        "output",
        "hydra.run.dir",
        "hydra.sweep.dir",
    ]
)
_TEXT_KEYS = _PATH_KEYS | {
    "mlflow.tracking_uri",
    "mlflow.run_name",
    "mlflow.experiment",
    "backend.init_method",
}
_FLAGS_WITH_A_VALUE = ("--cfg", "-c", "--package", "-p", "--info", "-i")
_PLAIN_FLAGS = ("--multirun", "-m", "--resolve", "--hydra-help", "--run", "-r")


@dataclass(frozen=True)
class Arguments:
    overrides: list[str]
    flags: list[str]
    command: str
    """As typed, without passwords."""

    def value(self, key: str) -> str | None:
        """The last value that the command line gives the key."""
        values = [parse(text).value() for text in self.overrides if parse(text).key_or_group == key]
        return str(values[-1]) if values and values[-1] is not None else None


def parse(override: str) -> Override:
    return OverridesParser.create().parse_overrides([override])[0]


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def tidy(command: str, arguments: list[str]) -> Arguments:
    is_sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    overrides, flags, remaining = [], [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        name, has_value, value = argument.partition("=")
        if name in ("--local-rank", "--local_rank"):  # torch.distributed.launch also sets LOCAL_RANK.
            remaining = remaining if has_value else remaining[1:]
        elif name in ("--config-dir", "-cd"):
            add_config_folder(value if has_value or not remaining else remaining.pop(0))
        elif name in _PLAIN_FLAGS or name in _FLAGS_WITH_A_VALUE:
            takes_next = (
                name in _FLAGS_WITH_A_VALUE and not has_value and remaining and "=" not in remaining[0]
            )
            flags += [argument, remaining.pop(0)] if takes_next else [argument]
        elif argument.startswith("-") or not (has_value or argument.startswith("~")):
            raise UserError(f"Cannot read {hide_credentials(argument)!r}. {_how_to_write(command, name)}")
        else:
            overrides += _tidy_override(argument, is_sweep)
    if flags and command != "train":
        raise UserError(f"`ddp-suite {command}` takes no flags, such as --multirun.")
    typed = shlex.join(["ddp-suite", *command.split(), *arguments])
    return Arguments(overrides, flags, hide_credentials(typed))


def _how_to_write(command: str, name: str) -> str:
    if re.fullmatch("--config-.*|-c[dnp]", name):
        return "For a config of your own, use experiment=NAME. --config-dir DIR adds a folder of options."
    if command in ("evaluate", "predict", "export"):
        return "Write settings as key=value, with no spaces, as in checkpoint=RUN_DIR. --help lists them."
    return (
        "Write settings as key=value, with no spaces, as in trainer.batch_size=128. "
        "--help lists them, and docs/migrating.md translates the usual flags."
    )


def _tidy_override(argument: str, is_sweep: bool) -> list[str]:
    key, _, value = argument.partition("=")
    name = key.lstrip("+")
    if name == "mlflow.tracking_uri" and hide_credentials(value) != value:
        os.environ[URI_VARIABLE] = value.strip("'\"")  # Hydra would write it to multirun.yaml.
        return [f"{key}=null"]
    if name.startswith("mlflow.tags."):
        key, argument = f"++{name}", f"++{name}={value}"
    is_quoted = re.fullmatch(r"""(['"]).*\1""", value)
    if name in _TEXT_KEYS and value != "null" and not is_quoted:
        is_list = is_sweep and not name.startswith("hydra") and not os.path.exists(value)  # noqa: PTH110
        parts = value.split(",") if is_list else [value]
        if name in _PATH_KEYS:
            parts = [str(Path(part).expanduser()) if part.startswith("~/") else part for part in parts]
        argument = f"{key}={','.join(map(quote, parts))}"
    for candidate in (argument, *[f"{key}={quote(value)}"] * (not value.startswith(("[", "{")))):
        try:
            override = parse(candidate)
        except HydraException:
            continue
        if override.is_sweep_override() and not is_sweep:
            raise UserError(f"{argument} has several values. Add --multirun, or write a list as [{value}].")
        return [candidate]
    raise UserError(f"Cannot read {argument!r}. Write key=value, a list as [a,b] and a mapping as {{a:1}}.")


def folders_and_settings(arguments: list[str], keys: tuple[str, ...]) -> tuple[list[Path], dict[str, str]]:
    """A folder's name may hold `=`, so only the known keys are settings."""
    values = {
        key: value for key, _, value in (text.partition("=") for text in arguments) if key in keys and value
    }
    paths = [Path(text).expanduser() for text in arguments if text.partition("=")[0] not in values]
    if not paths:
        raise UserError(
            f"Name one or more run or sweep folders. Optional: {', '.join(f'{k}=...' for k in keys)}"
        )
    return paths, values
