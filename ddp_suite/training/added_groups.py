"""Parameter groups that a callback adds during the run, as in gradual unfreezing."""

import logging
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddp_suite.errors import UserError
from ddp_suite.training.checkpoint import AddedGroup
from ddp_suite.training.optimizers import task_parameters

log = logging.getLogger(__name__)


class AddedGroups:
    """Keeps each as it was added, by its parameters' names, so that a resumed run can add it again."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, task: nn.Module) -> None:
        self._optimizer = optimizer
        self._first = len(optimizer.param_groups)
        self._named = dict(model.named_parameters()) | task_parameters(model, task, frozen_too=True)
        self._known: list[AddedGroup] = []

    def update(self) -> list[AddedGroup]:
        """All so far. Call this before the schedule sets a new group's rate."""
        for group in self._optimizer.param_groups[self._first + len(self._known) :]:
            names = {parameter: name for name, parameter in self._named.items()}
            settings = {
                key: value for key, value in group.items() if key not in ("params", "fused", "foreach")
            }
            self._known.append({"names": [names.get(p) for p in group["params"]], "settings": settings})
            for parameter in group["params"]:
                parameter.grad = None  # Until now no optimizer has cleared it.
        return self._known

    def restore(self, saved: list[AddedGroup]) -> None:
        """Those that the callback has not itself added again, in `on_start`."""
        for group in saved[len(self._optimizer.param_groups) - self._first :]:
            if None in group["names"]:
                log.warning("A callback's own parameters train on only if it adds them again in on_start.")
            # A placeholder keeps the saved state of later parameters in its place.
            parameters = [self._named[name] if name else torch.zeros(()) for name in group["names"]]
            self._optimizer.add_param_group(
                group["settings"] | {"params": [p.requires_grad_() for p in parameters]}
            )


def refuse_groups_on_one_rank(callback: str, added: list[dict[str, Any]], *shared: nn.Module) -> None:
    """Rank 0 alone would update those parameters, and the ranks would drift apart."""
    parameters = {parameter for group in added for parameter in group["params"]}
    if parameters and any(parameter in parameters for module in shared for parameter in module.parameters()):
        raise UserError(f"callbacks.{callback} adds a parameter group, so it needs `every_rank = True`.")
