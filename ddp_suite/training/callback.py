"""The points at which a run calls out."""

import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, ClassVar, TypeVar

from ddp_suite.errors import UserError
from ddp_suite.runs.records import Record, Result
from ddp_suite.training.checkpoint import Weights

_Hook = TypeVar("_Hook", bound=Callable[..., None])


def passive(hook: _Hook) -> _Hook:
    """Marks an `on_step` that never calls `request_stop`, or an `on_record` that reads no checkpoint.

    For any other, the ranks vote on stopping after every step, and checkpoints are waited for.
    """
    vars(hook)["is_passive"] = True
    return hook


def is_passive(hook: object) -> bool:
    return bool(getattr(hook, "is_passive", False))


class Callback:
    """Override what you need. `trainer` is the `Trainer`. Records hold figures for all ranks together."""

    every_rank: ClassVar[bool] = False
    """Callbacks run on rank 0 only. One that changes the model or its optimizer must run on every rank."""

    def on_start(self, trainer: Any) -> None:
        """After `load_state_dict`, if the run is resumed."""

    @passive
    def on_step(self, trainer: Any) -> None:
        """After every optimizer step. Reading a tensor's value here stalls a GPU."""

    @passive
    def on_record(self, trainer: Any, record: Record) -> None:
        """With each line of metrics.jsonl whose `kind` is `step`, `epoch` or `final`."""

    def on_training_end(self, trainer: Any) -> None:
        """After the last step, and before the best weights are tested."""

    def on_end(self, trainer: Any, result: Result) -> None:
        """However the run ended, unless it was killed outright. An error here costs a warning."""

    def scored_weights(self, weights: Weights) -> Weights:
        """The weights to validate and save in place of these."""
        return weights

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, as tensors and plain values. Rank 0's is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Monitoring(Callback):
    """One that judges epochs by a metric, which is checked before the run starts."""

    monitor: str
    picks_best: ClassVar[bool] = False
    """Whether it writes best.pt. It is then called first, and must be able to do without a val split."""


_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def check_hooks(key: str, callback: object) -> None:
    """A method that is named like a hook, and that nothing calls, was written for another library."""
    if not isinstance(callback, Callback):
        raise UserError(f"{key} must be a subclass of ddp_suite.callbacks.Callback.")
    classes = type(callback).__mro__
    methods = [method for kind in classes for method in vars(kind).values() if inspect.isfunction(method)]
    used = {name for method in methods for name in set(_names_used_by(method)) - {method.__name__}}
    for name in (name for kind in classes if issubclass(kind, Callback) for name in vars(kind)):
        is_like_a_hook = name.startswith(("on_", "before_", "after_")) and inspect.ismethod(
            getattr(callback, name)
        )
        if is_like_a_hook and name not in (*_HOOKS, *used):
            raise UserError(
                f"{key} has {name}, which would never be called. The hooks are {', '.join(_HOOKS)}. "
                "An epoch ends with on_record, where record['kind'] is 'epoch'."
            )


def _names_used_by(method: FunctionType) -> Iterator[str]:
    pending = [getattr(inspect.unwrap(method), "__code__", method.__code__)]
    while pending:
        code = pending.pop()
        yield from code.co_names
        pending += filter(inspect.iscode, code.co_consts)
