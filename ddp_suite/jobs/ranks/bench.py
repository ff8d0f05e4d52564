"""What one rank does for `ddp-suite bench`."""

import secrets
import shlex
import time
from dataclasses import asdict

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.bench import loader, scaling, sync
from ddp_suite.bench.settings import BenchSettings
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.checking import settings
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log
from ddp_suite.jobs.outcome import run_name
from ddp_suite.jobs.ranks.banner import describe_setting
from ddp_suite.jobs.ranks.work import Work
from ddp_suite.launch.signals import StopRequest
from ddp_suite.reports import bench as report
from ddp_suite.runs.bench import BenchFolder, Findings
from ddp_suite.runs.environment import describe_environment
from ddp_suite.runs.files import write_json
from ddp_suite.runs.folder import FORMAT_VERSION
from ddp_suite.training.recipe import Recipe

MEASURES = {"loader": loader.measure, "sync": sync.measure, "scaling": scaling.measure}


class BenchWork(Work):
    """The job's name says which benchmark."""

    def __init__(self, job: Job, recipe: Recipe, ranks: int) -> None:
        self._job, self._recipe, self.source = job, recipe, recipe.dataset.source
        self._settings = settings(BenchSettings, "bench", job.config["bench"])
        if ranks == 1 and job.name != "loader":
            raise UserError(
                f"`bench {job.name}` needs at least 2 ranks. Set backend.nproc, or use a launcher."
            )

    def run(self, backend: Backend, runtime: Runtime, stop: StopRequest) -> int:
        stop.end_on_signal()  # There is nothing to save.
        log.info("%s\n", describe_setting(self._job, self._recipe, backend, runtime))
        findings = MEASURES[str(self._job.name)](self._recipe, runtime, self._settings)
        if runtime.team.is_leader:
            self._report(findings, runtime)
        return 0

    def _report(self, findings: Findings, runtime: Runtime) -> None:
        job, used = self._job, runtime.describe()
        folder = BenchFolder(job.folder.path)
        record = {
            "format_version": FORMAT_VERSION,
            "id": secrets.token_hex(16),
            "bench": job.name,
            "name": f"bench {run_name(job)}",
            "command": job.command,
            "started": job.started,
            "ended": time.time(),
            "world_size": runtime.team.size,
            "backend": used,
        }
        log.info("%s\n", report.as_text(findings.tables))
        folder.write_config(job.config)
        write_json(folder.environment_file, describe_environment(job.command, used["device_name"]))
        report.draw(findings.tables, folder.path / "bench.png")
        write_json(folder.file, record | asdict(findings))
        log.info("Folder: %s\n%s", shlex.quote(str(folder.path)), findings.verdict)
