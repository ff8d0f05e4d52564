"""A trace of a few of rank 0's steps, by torch's profiler."""

from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveInt
from torch import profiler

from ddp_suite.runs.records import Result
from ddp_suite.training import Callback, Trainer
from ddp_suite.training.callback import passive


@dataclass
class Profiler(Callback):
    """Writes `profile/trace.json` for Perfetto, and the costliest operators to `profile/operators.txt`."""

    skip_steps: NonNegativeInt = 3
    steps: PositiveInt = 5

    def on_start(self, trainer: Trainer) -> None:
        folder = trainer.folder / "profile"
        cost = "self_cpu_time_total" if trainer.device.type == "cpu" else "self_device_time_total"

        def save(finished: profiler.profile) -> None:
            folder.mkdir(exist_ok=True)
            finished.export_chrome_trace(str(folder / "trace.json"))
            (folder / "operators.txt").write_text(finished.key_averages().table(sort_by=cost, row_limit=40))

        plan = profiler.schedule(wait=self.skip_steps, warmup=1, active=self.steps, repeat=1)
        self._profile = profiler.profile(schedule=plan, on_trace_ready=save, record_shapes=True)
        self._profile.start()

    @passive
    def on_step(self, trainer: Trainer) -> None:
        self._profile.step()

    def on_end(self, trainer: Trainer, result: Result) -> None:
        self._profile.stop()
