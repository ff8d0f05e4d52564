"""Running a job to its end, which for training may take restarts."""

from contextlib import nullcontext
from dataclasses import replace

from pydantic import NonNegativeInt

from ddp_suite.checking import checked_value
from ddp_suite.errors import JobError, UserError
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.agreement import agree_on, claim, job_timeout
from ddp_suite.jobs.ranks.rank import MakeRunner, run_rank
from ddp_suite.jobs.ranks.starting import OwnRanks
from ddp_suite.launch import elastic
from ddp_suite.launch.placement import OWN, has_started_mpi
from ddp_suite.runs.job import Job, Start
from ddp_suite.runs.logs import JobLog, log
from ddp_suite.runs.outcome import Outcome


def run_job(job: Job, make_runner: MakeRunner, process: Process) -> tuple[Job, Outcome]:
    """Also returns the job as the ranks have agreed on it."""
    job = agree_on(job, process)
    placement = process.placement
    nproc = job.config["backend"].get("nproc", "auto")
    if placement.launcher != OWN and nproc not in ("auto", placement.local_size, placement.world_size):
        log.warning("backend.nproc=%s does not apply: %s starts the ranks.", nproc, placement.launcher)
    limit = _restart_limit(job) if job.start else 0
    # A fork after MPI's start cannot use a GPU, so then even a launcher's only task is the rank itself.
    if (process.rendezvous or has_started_mpi(placement)) and not (limit or job.is_done):
        return job, run_rank(job, make_runner, process)
    ranks = OwnRanks(make_runner, process)
    restarts = 0
    with process.watched(job_timeout(job)) if process.rendezvous else nullcontext():
        while not job.is_done:
            job = replace(job, will_restart=restarts < limit)
            try:
                outcome = ranks.run(job)
            except JobError as error:
                if not job.will_restart or isinstance(error, UserError):
                    raise
                outcome = replace(Outcome.of_error(error), is_shown=False)
            # Bad input and divergence would only happen again, and a signal asks for a stop.
            if not job.will_restart or outcome.status != "failed" or outcome.signal:
                if not outcome.is_shown:
                    log.error("%s", outcome.error)
                return job, outcome
            restarts += 1
            _announce_restart(job, process, outcome, f"Restart {restarts} of {limit}.")
            try:
                job = claim(replace(job, start=Start.RESTART), process)
            except JobError as error:
                log.error("%s", error)
                return job, Outcome.of_error(error)
    return job, Outcome()


def _restart_limit(job: Job) -> int:
    """torchrun's agent can also do without a lost host, so restarts are left to it if it was given any."""
    limit: int = checked_value("backend.restarts", job.config["backend"].get("restarts", 0), NonNegativeInt)
    return 0 if elastic.agent_restarts() else limit


def _announce_restart(job: Job, process: Process, fault: Outcome, count: str) -> None:
    with JobLog(job.folder.path).listening(process.placement.is_leader) as job_log:
        if process.placement.is_leader and job.folder.holds_run():
            job_log.start_writing()
        log.warning("%s", count if fault.is_shown else f"{fault.error} {count}")
