"""What `evaluate`, `predict` and `export` share: a checkpoint, and settings that start from its own."""

import re
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from ddp_suite import models
from ddp_suite.checking import checked_value
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.building.from_checkpoint import TrainedSettings
from ddp_suite.jobs.building.targets import HYDRA_KEYS, targets_in
from ddp_suite.jobs.config.arguments import parse, text_of
from ddp_suite.jobs.config.composing import read_arguments
from ddp_suite.jobs.config.errors import explaining_config_errors
from ddp_suite.jobs.config.resolving import resolved, training_config
from ddp_suite.jobs.config.search_path import shipped
from ddp_suite.jobs.config.stored import merged
from ddp_suite.runs.config import CLASSIFICATION, GROUPS, Config, is_under
from ddp_suite.runs.credentials import holds_secret
from ddp_suite.training.checkpoint import Checkpoint, find_checkpoint, load_any_weights, load_checkpoint

REQUIRED = "???"
_OUR_TASKS = {"classification": CLASSIFICATION, "multilabel": "ddp_suite.tasks.MultiLabel"}
_PREPARING = ("image_size", "fit", "value_range", "channels", "mean", "std", "decode_size")


class Trained:
    def __init__(self, command: str, typed: list[str]) -> None:
        self.arguments = read_arguments(command, typed)
        self._overrides = self.arguments.overrides
        self._is_trusted = checked_value("trust", self.arguments.value("trust") or False, bool)
        self._kept: Config = {}
        """The stored option of each group whose section is used."""
        path = self.arguments.value("checkpoint")
        weights = self.arguments.value("weights")
        if path and weights:
            raise UserError("Give checkpoint or weights, not both.")
        self.checkpoint = load_checkpoint(find_checkpoint(Path(path))) if path else None
        found = load_any_weights(find_checkpoint(Path(weights))) if weights else None
        if found and "config" in found:  # It is one of ours.
            self.checkpoint = found
            self._overrides = [
                parse(re.sub(r"^\+*weights=", "checkpoint=", text_of(o))) for o in self._overrides
            ]
        self.stored: Config = self.checkpoint["config"] if self.checkpoint else self._typed_model(found)

    def _typed_model(self, weights: Checkpoint | None) -> Config:
        """With no run, the command line's model stands where the stored one would."""
        own = [o for o in self._overrides if is_under(o.key_or_group, ("model", "weights", "experiment"))]
        with explaining_config_errors(list(map(text_of, own))):
            config, _ = training_config(own)
        if not (config["weights"] or config["model"].get("pretrained")):
            raise UserError(
                "checkpoint needs a value: add checkpoint=RUN_DIR_OR_FILE to the command. "
                "Or name a model, with model.pretrained=true or weights=FILE."
            )
        self._overrides = [override for override in self._overrides if override not in own]
        self._is_trusted = True
        if config["weights"] and not weights:  # A recipe has named them.
            weights = load_any_weights(Path(config["weights"]))
        if weights and "task" in weights:  # Its thresholds.
            config["task"] |= {"_target_": _OUR_TASKS["multilabel"]}
        return config

    def section(self, group: str, builders: list[str], without: str = "") -> Config:
        """The stored one, or an empty one if the command line names another or a script built the object.

        A stored `_target_` is code that the checkpoint's author chose, so it must be one of `builders`.
        """
        choice = self.stored["choices"][group]
        section = {key: value for key, value in self.stored[group].items() if key != without}
        if self.stored.get("from_code") or self.arguments.value(group) not in (None, choice):
            return {}
        self._kept[group] = choice
        is_plain = not {"defaults", *HYDRA_KEYS[1:]} & set(section) and not targets_in(list(section.values()))
        is_plain &= not any(key.startswith("pretrained_") for key in section)  # timm's own sources.
        name = str(section.get("name", ""))
        is_of_hub = "/" in name.removeprefix("timm/") or "transformers" in str(section.get("_target_"))
        fetches_config = is_of_hub and "architecture" not in (self.checkpoint or {})
        is_ours = section.get("_target_") in builders and is_plain and not (":" in name or fetches_config)
        if not (is_ours or self._is_trusted):
            foreign = some(repr(target) for target in targets_in(section) if target not in builders)
            raise UserError(
                f"The checkpoint builds its {group} with {foreign or 'unusual arguments'}, which could run "
                "any code. If you trust its author, add trust=true."
            )
        return section

    def task_sections(self, with_metrics: bool) -> Config:
        """Our own tasks need no loss to score. Naming one takes it in place of the user's."""
        named = self.arguments.value("task")
        made_by = self.stored["task"].get("made_by")
        if ours := _OUR_TASKS.get(named or str(made_by).lower()) or (named and CLASSIFICATION):
            return {"task": {"_target_": ours}}
        task = self.section("task", list(_OUR_TASKS.values()), without="" if with_metrics else "metrics")
        if task.get("_target_") in _OUR_TASKS.values():
            return {"task": task}
        return {"task": task, "loss": self.section("loss", [])}

    def configure(self, kind: type[TrainedSettings], **own: Any) -> Config:
        """The overrides, merged into the stored model, these sections and values, and the keys of `kind`."""
        keys = {field.name: REQUIRED if field.default is MISSING else field.default for field in fields(kind)}
        own = keys | own
        own["model"] = self.section("model", [f"ddp_suite.models.{name}" for name in models.__all__])
        if holds_secret(own) and not self._is_trusted:
            raise UserError(
                "The checkpoint's settings ask for a secret from your environment. "
                "If you trust its author, add trust=true."
            )
        groups = [group for group in GROUPS if group in own]
        own |= {group: shipped("config").get(group, {}) | own[group] for group in groups}
        if self.checkpoint:
            del own["weights"], own["classes"]
        else:
            own.setdefault("dataset", dict.fromkeys(_PREPARING))
            own["weights"] = self.stored["weights"]
        with explaining_config_errors():
            config = resolved(merged(own | {"choices": self._kept}, self._overrides), Path.cwd(), only=own)
        if unnamed := [group for group in groups if "_target_" not in (config[group] or {})]:
            raise UserError(
                "This run was made by ddp_suite.fit, so say what its script built: add "
                + " and ".join(f"{group}=NAME or +{group}._target_=MODULE.FUNCTION" for group in unnamed)
                + ", with the same arguments."
            )
        # A model that was trained in fp32 is not scored in bf16 by default.
        trained_in = (self.checkpoint or self.stored["backend"])["precision"]
        if config.get("backend", {}).get("precision") == "auto" and trained_in == "fp32":
            config["backend"]["precision"] = "fp32"
        return config
