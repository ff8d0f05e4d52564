"""What `evaluate`, `predict` and `export` share: a checkpoint, and settings that start from its own."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from torch import nn

from ddp_suite import models
from ddp_suite.backends import Backend
from ddp_suite.checking import checked_value
from ddp_suite.data import Preprocessing
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.from_config import ModelBuilder, instantiate_metrics, task_target
from ddp_suite.jobs.building.targets import HYDRA_KEYS, find_target, has_target
from ddp_suite.jobs.config.arguments import parse
from ddp_suite.jobs.config.composing import compose, read_arguments
from ddp_suite.jobs.config.errors import explaining_config_errors
from ddp_suite.jobs.config.given import GIVEN, changes_to_stored, escaped, store_option
from ddp_suite.jobs.config.resolving import resolved, training_config
from ddp_suite.jobs.config.search_path import shipped
from ddp_suite.models.trial import try_model
from ddp_suite.models.weights import load_weights
from ddp_suite.runs.config import CLASSIFICATION, GROUPS, MULTILABEL, Config
from ddp_suite.runs.credentials import holds_secret
from ddp_suite.runs.outputs import OVERWRITE_OR_MOVE, Outputs
from ddp_suite.tasks import Task
from ddp_suite.tasks.task import Loss
from ddp_suite.training import BinaryCrossEntropy, CrossEntropy
from ddp_suite.training.checkpoint import Checkpoint, find_checkpoint, load_any_weights, load_checkpoint

REQUIRED = "???"
_OUR_TASKS = {"classification": CLASSIFICATION, "multilabel": MULTILABEL}
_PREPARING = ("image_size", "fit", "value_range", "channels", "mean", "std", "decode_size")


class Trained:
    def __init__(self, command: str, typed: list[str]) -> None:
        self.arguments = arguments = read_arguments(command, typed)
        self._is_trusted = checked_value("trust", arguments.value("trust") or False, bool)
        path, weights = arguments.value("checkpoint"), arguments.value("weights")
        if path and weights:
            raise UserError("Give checkpoint or weights, not both.")
        self._kept: Config = {}
        self.checkpoint = load_checkpoint(find_checkpoint(Path(path))) if path else None
        found = load_any_weights(find_checkpoint(Path(weights))) if weights else None
        if found and "config" in found:  # It is one of ours.
            renamed = [re.sub(r"^\+*weights=", "checkpoint=", text) for text in arguments.overrides]
            self.checkpoint, self.arguments = found, replace(arguments, overrides=renamed)
        self.stored: Config = self.checkpoint["config"] if self.checkpoint else self._typed_model(found)

    def _typed_model(self, weights: Checkpoint | None) -> Config:
        """With no run, the command line's model stands where the stored one would."""
        keys = {text: parse(text).key_or_group.partition(".")[0] for text in self.arguments.overrides}
        own = [text for text, key in keys.items() if key in ("model", "weights", "experiment")]
        with explaining_config_errors(own):
            config, _ = training_config(own)
        if not (config["weights"] or config["model"].get("pretrained")):
            raise UserError(
                "checkpoint needs a value: add checkpoint=RUN_DIR_OR_FILE to the command. "
                "Or name a model, with model.pretrained=true or weights=FILE."
            )
        self.arguments = replace(self.arguments, overrides=[text for text in keys if text not in own])
        self._is_trusted = True
        if config["weights"] and not weights:  # A recipe has named them.
            weights = load_any_weights(Path(config["weights"]))
        if weights and "task" in weights:  # Its thresholds.
            config["task"] |= {"_target_": MULTILABEL}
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
        is_plain = not {"defaults", *HYDRA_KEYS[1:]} & set(section) and not has_target(list(section.values()))
        is_plain &= not any(key.startswith("pretrained_") for key in section)  # timm's own sources.
        is_ours = section.get("_target_") in builders and is_plain and ":" not in str(section.get("name", ""))
        if not (is_ours or self._is_trusted):
            raise UserError(
                f"The checkpoint builds its {group} with {section.get('_target_')!r} and arguments that "
                "ddp-suite does not vouch for, and that could run any code. "
                "If you trust its author, add trust=true."
            )
        return section

    def task_sections(self, with_metrics: bool) -> Config:
        """Our own tasks need no loss to score. Naming one takes it in place of the user's."""
        named, made_by = self.arguments.value("task"), self.stored["task"].get("made_by")
        if ours := _OUR_TASKS.get(named or str(made_by).lower()) or (named and CLASSIFICATION):
            if named in _OUR_TASKS:  # Its option would also set keys that only training has.
                others = [text for text in self.arguments.overrides if parse(text).key_or_group != "task"]
                self.arguments = replace(self.arguments, overrides=others)
            return {"task": {"_target_": ours}}
        task = self.section("task", list(_OUR_TASKS.values()), without="" if with_metrics else "metrics")
        if task.get("_target_") in _OUR_TASKS.values():
            return {"task": task}
        return {"task": task, "loss": self.section("loss", [])}

    def configure(self, **own: Any) -> Config:
        """The overrides, applied to the stored model and to the command's own keys and sections."""
        own["overwrite"] = False
        own["model"] = self.section("model", [f"ddp_suite.models.{name}" for name in models.__all__])
        if holds_secret(own) and not self._is_trusted:
            raise UserError(
                "The checkpoint's settings ask for a secret from your environment. "
                "If you trust its author, add trust=true."
            )
        groups, defaults = [group for group in GROUPS if group in own], shipped("config")
        if not self.checkpoint:
            own.setdefault("dataset", dict.fromkeys(_PREPARING))
            own |= {"classes": None, "weights": self.stored["weights"]}
        own |= {group: defaults.get(group, {}) | store_option(group, escaped(own[group])) for group in groups}
        # A data set's option picks its augmentation, so that group must be listed too.
        entries = ["_self_", {"augment": None}, *({group: GIVEN} for group in groups)]
        ConfigStore.instance().store(
            "trained", {"defaults": entries, "checkpoint": None, "trust": False} | escaped(own)
        )
        overrides = changes_to_stored(self.arguments.overrides, self._kept)
        with explaining_config_errors(overrides, "trained"):
            config = resolved(compose(overrides, "trained"), Path.cwd(), only=("checkpoint", *own))
        if unnamed := [group for group in groups if "_target_" not in config[group]]:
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


def check_outputs(outputs: Outputs, config: Config) -> None:
    if not checked_value("overwrite", config["overwrite"], bool):
        outputs.refuse_to_replace(OVERWRITE_OR_MOVE)


def origin(config: Config) -> str:
    return str(
        config["checkpoint"] or config["weights"] or f"the pretrained {config['model'].get('name', 'model')}"
    )


def trained_model(config: Config, checkpoint: Checkpoint, backend: Backend) -> nn.Module:
    """The config's model with the checkpoint's weights, which must fit it whole."""
    preprocessing, count = Preprocessing(**checkpoint["preprocessing"]), len(checkpoint["classes"])
    model = ModelBuilder.of(config["model"])(count, preprocessing.channels, preprocessing.shape, True)
    try_model(model, preprocessing, count, backend)
    load_weights(model, checkpoint["model"], origin(config), may_renew_head=False)
    return model.eval()


def trained_task(config: Config, checkpoint: Checkpoint, images: int) -> Task:
    classes = checkpoint["classes"]
    task: Task = task_target(config["task"])(num_classes=len(classes))
    loss: Loss = BinaryCrossEntropy() if task.is_multilabel else CrossEntropy()
    if "loss" in config:  # Any class weights come with the saved state.
        target = find_target("loss", config["loss"], ["class_counts", "image_count"], scores=True)
        loss = target(class_counts=dict.fromkeys(classes, 1), image_count=2)
    task.setup(classes, loss, instantiate_metrics(config["task"]), images)
    task.load_state_dict(checkpoint.get("task", {}), strict="loss" in config)
    return task
