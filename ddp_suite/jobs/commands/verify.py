"""`ddp-suite verify`."""

import shlex
from dataclasses import asdict

from ddp_suite.backends.runtime import Runtime
from ddp_suite.checking import settings
from ddp_suite.errors import counted
from ddp_suite.jobs.commands.diagnostics import diagnostic_job
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.runners import DiagnosticRunner
from ddp_suite.jobs.ranks.running import run_job
from ddp_suite.launch.signals import StopRequest
from ddp_suite.runs.environment import describe_environment
from ddp_suite.runs.files import write_json
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import JobLog, format_table, log
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.outputs import Outputs
from ddp_suite.runs.records import FORMAT_VERSION
from ddp_suite.verify.stages import Stage
from ddp_suite.verify.steps import Verification, VerifySettings

_REPORT = "verify.json"


def verify(typed: list[str], process: Process) -> int:
    job = diagnostic_job("verify", typed, asdict(VerifySettings()), [_REPORT])
    return run_job(job, VerifyRunner, process)[1].exit_status


class VerifyRunner(DiagnosticRunner):
    def __init__(self, job: Job, process: Process) -> None:
        super().__init__(job, process)
        self._settings = settings(VerifySettings, "verify", job.config["verify"])

    def run(self, runtime: Runtime, stop: StopRequest, job_log: JobLog) -> Outcome:
        self.begin(runtime, stop)
        verification = Verification(self.components, runtime)
        verification.run(self._settings.steps)
        if runtime.world.is_leader:
            self._report(verification, runtime)
        differs = runtime.world.broadcast(bool(verification.stages.first_difference))
        return Outcome("failed" if differs else "finished")

    def _report(self, verification: Verification, runtime: Runtime) -> None:
        job = self.job
        stages = verification.stages
        used = runtime.describe()
        verdict = _verdict(verification)
        file = job.folder.path / _REPORT
        record = {
            "format_version": FORMAT_VERSION,
            "passed": not stages.first_difference,
            "verdict": verdict,
            "steps": verification.steps,
            "stages": [asdict(stage) | {"passed": not stage.differs} for stage in stages],
            "world_size": runtime.world.size,
            "backend": used,
            "environment": describe_environment(job.command, used["device_name"]),
            "config": job.config,
        }
        with Outputs("verify", [file]).writing():
            write_json(file, record)
        table = format_table([["stage", "error", "limit", "result", "largest at"], *map(_row, stages)])
        log.info("\n%s\n\nReport: %s\n%s", table, shlex.quote(str(file)), verdict)


def _row(stage: Stage) -> list[str]:
    result = "DIFFERS" if stage.differs else "ok" if stage.comparisons else "none"
    return [
        stage.name,
        f"{stage.error:.1e}" if stage.error else "0",
        f"{stage.limit:g}",
        result,
        stage.place or "",
    ]


def _verdict(verification: Verification) -> str:
    if not (stage := verification.stages.first_difference):
        return f"Passed: {counted(verification.steps, 'step')} agreed with the CPU in plain fp32."
    verdict = f"Failed. The first difference is in `{stage.name}`, at {stage.place}."
    if verification.reference and verification.reference.draws_random_numbers:
        verdict += " The model draws random numbers other than dropout's, which may be the only cause."
    return verdict
