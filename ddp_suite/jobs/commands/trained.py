"""What `evaluate`, `predict` and `export` share: a checkpoint, and settings that start from its own."""

from pathlib import Path
from typing import Any

from ddp_suite import models
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.checking import checked_value
from ddp_suite.jobs.building.targets import has_target
from ddp_suite.jobs.config.arguments import Arguments
from ddp_suite.jobs.config.composing import apply_overrides, shipped_defaults
from ddp_suite.runs.config import Config
from ddp_suite.training.checkpoint import find_checkpoint, load_checkpoint

REQUIRED = "???"


class Trained:
    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        if not (path := arguments.value("checkpoint")):
            raise UserError("checkpoint needs a value: add checkpoint=RUN_DIR_OR_FILE to the command.")
        self._is_trusted = checked_value("trust", arguments.value("trust") or False, bool)
        self.checkpoint = load_checkpoint(find_checkpoint(Path(path)))
        self.stored: Config = self.checkpoint["config"]
        self._choices: dict[str, str | None] = {}

    def section(self, group: str, builders: list[str]) -> Config:
        """The stored one, or an empty one if the command line names another or a script built the object.

        A stored `_target_` is code that the checkpoint's author chose, so it must be one of `builders`.
        """
        choice, section = self.stored["choices"][group], self.stored[group]
        is_kept = not self.stored.get("from_code") and self._arguments.value(group) in (None, choice)
        self._choices[group] = choice if is_kept else None
        if not is_kept:
            return {}
        arguments = [value for key, value in section.items() if key != "_target_"]
        names_a_hub = ":" in str(section.get("name", ""))
        is_ours = section.get("_target_") in builders and not (has_target(arguments) or names_a_hub)
        if not (is_ours or self._is_trusted):
            raise UserError(
                f"The checkpoint builds its {group} with {section.get('_target_')!r} and arguments that "
                "ddp-suite does not vouch for, and that could run any code. "
                "If you trust its author, add trust=true."
            )
        return dict(section)

    def configure(self, *sections: str, **own: Any) -> Config:
        """The overrides, applied to the stored model, the default `sections` and the command's own keys."""
        own["model"] = self.section("model", [f"ddp_suite.models.{name}" for name in models.__all__])
        defaults = shipped_defaults()
        base = {key: defaults[key] for key in sections} | {"choices": defaults["choices"] | self._choices}
        config = apply_overrides(base | {"checkpoint": None, "trust": False} | own, self._arguments.overrides)
        if unnamed := [group for group in self._choices if "_target_" not in config[group]]:
            raise UserError(
                "This run was made by ddp_suite.fit, so say what its script built: add "
                + " and ".join(f"{group}=NAME or +{group}._target_=MODULE.FUNCTION" for group in unnamed)
                + ", with the same arguments."
            )
        # A model that was trained in fp32 on purpose is not scored in bf16 by default.
        is_open = "backend" in config and config["backend"]["precision"] == "auto"
        if is_open and self.stored["backend"]["precision"] == "fp32":
            config["backend"]["precision"] = "fp32"
        return config
