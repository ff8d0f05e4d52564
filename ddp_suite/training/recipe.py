"""Everything that a run is made of, built and checked but not yet on a device."""

from dataclasses import dataclass

from torch import nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.augment import Augment
from ddp_suite.data.dataset import Dataset
from ddp_suite.data.loader import Loader
from ddp_suite.data.order import Order
from ddp_suite.errors import UserError
from ddp_suite.models.trial import try_model
from ddp_suite.training.callback import Callback
from ddp_suite.training.optimizers import OptimizerRecipe
from ddp_suite.training.schedules import Schedule, ScheduleRecipe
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

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def order(self, ranks: int) -> Order:
        return Order(len(self.dataset.splits["train"]), self.settings.global_batch_size(ranks), self.seed)

    def shards_per_step(self, ranks: int) -> int:
        return self.sync.shards_per_step(self.order(ranks).batch_size, self.settings.micro_batch_size, ranks)

    def training_loader(self, runtime: Runtime) -> Loader:
        return self.dataset.loader("train", runtime.device, runtime.cores, self.augment, self.seed)

    def check(self, ranks: int) -> None:
        """What can only be known with the data and the model at hand."""
        dataset, order = self.dataset, self.order(ranks)
        self.shards_per_step(ranks)
        try_model(self.model, dataset.preprocessing, len(dataset.classes))
        if self.settings.eval_split == "test" and "test" not in dataset.splits:
            raise UserError("trainer.eval_split=test, but the data has no test split.")
        optimizer = self.optimizer.build(self.model, order.batch_size, fused=False)
        schedule = Schedule(self.schedule, optimizer, self.settings.epochs, order.steps_per_epoch)
        if schedule.follows_validation and "val" not in dataset.splits:
            raise UserError("ReduceLROnPlateau needs a val split. Set dataset.val_fraction.")
        for name, callback in self.callbacks.items():
            if not isinstance(callback, Callback):
                raise UserError(f"callbacks.{name} must be a subclass of ddp_suite.callbacks.Callback.")
            callback._check_dataset(dataset)
