"""Everything that a run is made of, built and checked but not yet on a device."""

from dataclasses import dataclass

from torch import nn

from ddp_suite.data.augment import Augment
from ddp_suite.data.dataset import Dataset
from ddp_suite.data.order import Order
from ddp_suite.training.callback import Callback
from ddp_suite.training.optimizers import OptimizerRecipe
from ddp_suite.training.schedules import ScheduleRecipe
from ddp_suite.training.settings import TrainerSettings
from ddp_suite.training.sync import GradientSync


@dataclass(frozen=True)
class Recipe:
    model: nn.Module
    dataset: Dataset
    augment: Augment
    loss: nn.Module
    optimizer: OptimizerRecipe
    schedule: ScheduleRecipe
    sync: GradientSync
    callbacks: dict[str, Callback]
    settings: TrainerSettings
    seed: int

    def order(self, ranks: int) -> Order:
        return Order(len(self.dataset.splits["train"]), self.settings.global_batch_size(ranks), self.seed)

    def shards_per_step(self, ranks: int) -> int:
        return self.sync.shards_per_step(self.order(ranks).batch_size, self.settings.micro_batch_size, ranks)
