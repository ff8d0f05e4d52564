"""`ddp-suite bench`."""

import shlex
from dataclasses import asdict

from ddp_suite.backends.runtime import Runtime
from ddp_suite.bench import loader, scaling, sync
from ddp_suite.bench.settings import BenchSettings
from ddp_suite.checking import settings
from ddp_suite.data import Source
from ddp_suite.errors import UserError, suggest
from ddp_suite.jobs.commands.diagnostics import diagnostic_job
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.runners import DiagnosticRunner
from ddp_suite.jobs.ranks.running import run_job
from ddp_suite.launch.signals import StopRequest
from ddp_suite.reports import bench as report
from ddp_suite.runs.bench import BenchFolder
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import JobLog, log
from ddp_suite.runs.outcome import Outcome
from ddp_suite.tracking.background import finish_tracking
from ddp_suite.tracking.destination import Destination

_MEASURES = {"loader": loader.measure, "sync": sync.measure, "scaling": scaling.measure}
_FILES = ("bench.json", "bench.png", "environment.json", "mlflow.json")


def bench(typed: list[str], process: Process) -> int:
    kind, *rest = typed or [""]
    if kind not in _MEASURES:
        raise UserError(f"Say which benchmark, as in `ddp-suite bench loader`. {suggest(kind, _MEASURES)}")
    job = diagnostic_job(f"bench {kind}", rest, asdict(BenchSettings()), _FILES)
    destination = settings(Destination, "mlflow", job.config["mlflow"])
    folder = BenchFolder(job.folder.path)
    status = run_job(job, BenchRunner, process)[1].exit_status
    if process.placement.is_leader and not status:
        process.sender.follow(folder.path, destination)  # Only now, so that it takes no core from the timing.
        finish_tracking(process.sender, [folder], destination)
    return status


class BenchRunner(DiagnosticRunner):
    """The job's name says which benchmark."""

    def __init__(self, job: Job, process: Process) -> None:
        super().__init__(job, process)
        self._settings = settings(BenchSettings, "bench", job.config["bench"])

    def build(self, ranks: int, source: Source | None) -> Source:
        if ranks == 1 and self.job.name == "sync":
            raise UserError("`bench sync` needs at least 2 ranks. Set backend.nproc, or use a launcher.")
        return super().build(ranks, source)

    def run(self, runtime: Runtime, stop: StopRequest, job_log: JobLog) -> Outcome:
        job = self.job
        folder = BenchFolder(self.job.folder.path)
        self.begin(runtime, stop)
        findings = _MEASURES[str(job.name)](self.components, runtime, self._settings)
        if runtime.world.is_leader:
            log.info("%s\n", report.format_tables(findings.tables))
            report.draw(findings.tables, folder.path / "bench.png")
            about = {"bench": job.name, "name": f"bench {job.run_name()}", "command": job.command}
            used = {"started": job.started, "world_size": runtime.world.size, "backend": runtime.describe()}
            folder.write(job.config, about | used, findings)
            log.info("Folder: %s\n%s", shlex.quote(str(folder.path)), findings.verdict)
        return Outcome()
