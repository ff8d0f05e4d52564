"""The runners whose components come from a config. Unlike `fit`'s, they need Hydra."""

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data import Source
from ddp_suite.jobs.building.from_config import ConfigBuilder
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.rank import Runner
from ddp_suite.jobs.ranks.train import TrainRunner
from ddp_suite.launch.signals import StopRequest
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import log
from ddp_suite.training.memory import with_a_micro_batch_that_fits
from ddp_suite.training.startup import describe_setting


def train_runner(job: Job, process: Process) -> TrainRunner:
    builder = ConfigBuilder(job, process.sender)
    return TrainRunner(job, process, builder.backend, builder.data, builder.build)


class DiagnosticRunner(Runner):
    """Builds what training would, for `bench` and `verify`."""

    def __init__(self, job: Job, process: Process) -> None:
        self.job = job
        self._builder = ConfigBuilder(job, process.sender)
        self.backend = self._builder.backend
        self.data = self._builder.data

    def build(self, ranks: int, source: Source | None) -> Source:
        self.components = self._builder.build(ranks, source)
        return self.components.data.source

    def begin(self, runtime: Runtime, stop: StopRequest) -> None:
        stop.end_on_signal()  # There is nothing to save.
        self.components = with_a_micro_batch_that_fits(self.components, runtime, None)
        log.info("%s\n", describe_setting(self.job.config, self.components, self.backend, runtime))
