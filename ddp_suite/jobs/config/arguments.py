"""Tidying a command line, so that Hydra accepts what a shell user types."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString
from hydra.errors import HydraException

from ddp_suite.errors import UserError
from ddp_suite.runs.config import GROUPS
from ddp_suite.runs.credentials import as_interpolations, hide_credentials
from ddp_suite.runs.keys import Trait, has_trait
from ddp_suite.tracking.destination import URI_VARIABLE

_SHORT_FLAGS = {"-m": "--multirun", "-r": "--run", "-c": "--cfg", "-p": "--package", "-i": "--info"}
_SHORT_FLAGS |= {"-cd": "--config-dir", "-cp": "--config-path", "-cn": "--config-name"}
_SHORT_FLAGS |= {"-sc": "--shell-completion"}
_CONFIG_FLAGS = ("--config-dir", "--config-path", "--config-name")
_PLAIN_FLAGS = ("--multirun", "--run", "--resolve", "--hydra-help", "--shell-completion")
_ADDS_AN_OPTION = rf"\+({'|'.join(GROUPS)}|experiment)=[^{{]"
_UP_TO_A_COMMA = r"(?:\$\{(?:\$\{.*?\}|.)*?\}|[^,])+"  # But not one inside ${...}.


class CommandLine(NamedTuple):
    """As it was typed, but for secrets."""

    overrides: list[str]
    flags: dict[str, str]
    """By long name, with its value or an empty one."""
    text: str

    def parsed(self, is_sweep: bool) -> "Arguments":
        overrides = []
        added: list[str] = []
        for typed in self.overrides:
            # Our defaults list has every group already, so Hydra would refuse the usual `+`.
            override = _tidy(typed[1:] if re.match(_ADDS_AN_OPTION, typed) else typed, is_sweep)
            if override.is_sweep_override() and not is_sweep:
                remedy = f"Add --multirun, or write a list as [{text_of(override).partition('=')[2]}]."
                raise UserError(f"{text_of(override)} has several values. {remedy}")
            if not typed.startswith("+callbacks=") or typed.startswith("+callbacks={"):
                overrides.append(override)
            elif names := names_in(override):
                added += names
            else:  # A sweep over them.
                overrides.append(_tidy(typed[1:], is_sweep))
        return Arguments(overrides, self.flags, self.text, added)


@dataclass(frozen=True)
class Arguments:
    overrides: list[Override]
    flags: dict[str, str]
    command: str
    """As typed, without passwords."""
    added_callbacks: list[str]

    def value(self, key: str) -> str | None:
        """The last value that the command line gives the key."""
        values = [override.value() for override in self.overrides if override.key_or_group == key]
        return str(values[-1]).replace(r"\${", "${") if values and values[-1] is not None else None


@lru_cache(1024)
def parse(override: str) -> Override:
    """Callers share the result, so none may change it."""
    return OverridesParser.create().parse_overrides([override])[0]


def text_of(override: Override) -> str:
    """For Hydra, which takes only text."""
    return str(override.input_line)


def names_in(override: Override) -> list[str]:
    """The options that it picks, if its value is one name or a list."""
    value = override.value()
    if isinstance(value, list):
        return list(map(str, value))
    return [value] if isinstance(value, str) else []


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def split_arguments(command: str, typed: list[str]) -> CommandLine:
    """Into flags and overrides, in any order. argparse would take a slip such as `-pretrained` for `-p`."""
    typed = list(map(_without_secrets, typed))
    overrides = []
    flags = {}
    remaining = list(typed)
    while remaining:
        argument = remaining.pop(0)
        name, has_value, value = argument.partition("=")
        name = _SHORT_FLAGS.get(name, name)
        if name in ("--local-rank", "--local_rank"):  # torch.distributed.launch also sets LOCAL_RANK.
            remaining = remaining if has_value else remaining[1:]
        elif name in (*_CONFIG_FLAGS, *_PLAIN_FLAGS, "--cfg", "--package", "--info"):
            if command != "train" and name not in _CONFIG_FLAGS:
                raise UserError(f"`ddp-suite {command}` takes no flags, such as --multirun.")
            takes_next = remaining and not has_value and (name in _CONFIG_FLAGS or "=" not in remaining[0])
            flags[name] = remaining.pop(0) if takes_next and name not in _PLAIN_FLAGS else value
        elif argument.startswith("-") or not (has_value or argument.startswith("~")):
            is_trained = command in ("evaluate", "predict", "export")
            raise UserError(
                f"Cannot read {hide_credentials(argument)!r}. Write settings as key=value, with no spaces, "
                f"as in {'checkpoint=RUN_DIR' if is_trained else 'trainer.batch_size=128'}. "
                "--help lists them, and docs/migrating.md translates the usual flags."
            )
        else:
            overrides.append(argument)
    as_typed = shlex.join(["ddp-suite", *command.split(), *map(hide_credentials, typed)])
    return CommandLine(overrides, flags, as_typed)


def _without_secrets(argument: str) -> str:
    """Hydra writes the overrides to multirun.yaml, and we record the command."""
    key, _, text = argument.partition("=")
    name = key.lstrip("+~")
    if not text or argument.startswith("-") or name == "mlflow.tracking_uri":
        return argument
    try:
        override = parse(argument)
        is_choice = isinstance(override.value(), ChoiceSweep)
        value: object = list(override.sweep_iterator()) if is_choice else override.value()
    except HydraException:
        is_choice = False
        value = text
    if type(value) in (int, float):  # As a password, 007 is not 7.
        value = text
    if (hidden := as_interpolations(value, name)) == value:
        return argument
    return f"{key}={','.join(map(_as_text, hidden)) if is_choice else _as_text(hidden)}"


def _as_text(value: object) -> str:
    """In the grammar of overrides."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_text(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_text, value))}]"
    return quote(value) if isinstance(value, str) else "null" if value is None else str(value)


def _tidy(argument: str, is_sweep: bool) -> Override:
    key, _, value = argument.partition("=")
    name = key.lstrip("+")
    is_path = has_trait(name, Trait.PATH)
    if name == "mlflow.tracking_uri" and hide_credentials(value) != value:
        os.environ[URI_VARIABLE] = value.strip("'\"")  # Hydra would write it to multirun.yaml.
        return parse(f"{key}=null")
    if name.startswith("mlflow.tags."):
        key = f"++{name}"
        argument = f"++{name}={value}"
    is_list = is_sweep and not name.startswith("hydra") and not os.path.exists(value)  # noqa: PTH110
    is_choice = is_list and re.fullmatch(r"choice\(.*\)", value)
    is_tables = name == "dataset.labels" and re.fullmatch(r"\[.*\]", value)
    if (is_path or has_trait(name, Trait.TEXT)) and not (
        is_choice or is_tables or re.fullmatch(r"""null|(['"]).*\1""", value)
    ):
        parts = re.findall(_UP_TO_A_COMMA, value) if is_list else [value]
        parts = [str(Path(p).expanduser()) if is_path and p.startswith("~/") else p for p in parts]
        # A path that exists is no interpolation, whatever its name.
        parts = [p.replace("${", r"\${") if is_path and os.path.exists(p) else p for p in parts]  # noqa: PTH110
        argument = f"{key}={','.join(map(quote, parts))}"
    for candidate in [argument] if value.startswith(("[", "{")) else [argument, f"{key}={quote(value)}"]:
        with suppress(HydraException):
            return parse(candidate)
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
