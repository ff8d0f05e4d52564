"""Where a halving sweep has a run wait, and the mean of its latest weights."""

from typing import Any

from torch import nn

from ddp_suite.training.checkpoint import Weights

_AVERAGED_SHARE = 1 / 3  # Of the steps until the pause.
_MOST_SAMPLES = 32


class Paused(Exception):
    pass


class Pause:
    """A high rate hides how good a run is until its schedule lowers it. Averaging stands in for that.

    The mean is in last.pt, so that a run that was killed gives the same score.
    """

    def __init__(self, share: float, total_steps: int, warmup_steps: int, state: dict[str, Any]) -> None:
        self.share = share
        self.step = max(round(share * total_steps), warmup_steps, 1)
        window = max(round(_AVERAGED_SHARE * self.step), 1)
        self._samples = range(self.step, self.step - window, -max(window // _MOST_SAMPLES, 1))
        self._count: int = 0
        self.mean: Weights = {}
        if state.get("step") == self.step:
            self._count = state["count"]
            self.mean = state["mean"]

    def observe(self, step: int, model: nn.Module) -> None:
        if step not in self._samples:
            return
        self._count += 1
        for key, value in model.state_dict().items():
            if value.is_floating_point():
                now = value.float()
                mean = self.mean.get(key, now).to(now.device).lerp(now, 1 / self._count)
                self.mean[key] = mean.where(now.isfinite(), now)  # An attention mask is meant to be infinite.

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "count": self._count, "mean": self.mean}
