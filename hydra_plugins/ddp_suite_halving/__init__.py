"""`hydra/sweeper=halving`. Hydra takes plugins only from here. Every Hydra program imports this."""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class HalvingSweeper(Sweeper):
    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context = hydra_context
        self.config = config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )
        self._task_function = task_function

    def sweep(self, arguments: list[str]) -> None:
        from ddp_suite.jobs.commands.halving import run_halving

        run_halving(self, self._task_function, self._settings, arguments)
