"""Starting a job's ranks, unless a launcher has. As a program, this is one rank of `backend=cpu_mpi`."""

import pickle
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ddp_suite.backends.catalogue import require_working
from ddp_suite.errors import JobError
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.agreement import job_timeout, rendezvous_settings
from ddp_suite.jobs.ranks.rank import DryRun, MakeRunner, run_rank
from ddp_suite.launch import local
from ddp_suite.launch.address import listen
from ddp_suite.launch.placement import OWN, Placement
from ddp_suite.launch.rendezvous import Rendezvous
from ddp_suite.runs.config import flatten
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import JobLog, log, log_to_console, silenced
from ddp_suite.runs.outcome import Outcome


class OwnRanks:
    """Starts the ranks of one job, as often as it is asked to. The job is checked only once."""

    def __init__(self, make_runner: MakeRunner, process: Process) -> None:
        self._make_runner = make_runner
        self._process = process
        self._count = 0
        self._dry_run: DryRun | None = None

    def run(self, job: Job) -> Outcome:
        if rendezvous := self._process.rendezvous:
            return self._fork_launched_rank(job, rendezvous)
        if not self._count:
            self._count, self._dry_run = local.in_child(partial(self._check, job), job_timeout(job))
        elif self._dry_run and job.earlier:  # train.log has those lines.
            self._dry_run = replace(self._dry_run, log_lines=())
        if not self._dry_run:
            return self._through_mpiexec(job)
        count = self._count
        share = self._process.placement.share
        with listen(Placement()) as listener:
            placements = (Placement(OWN, rank, count, rank, count, share) for rank in range(count))
            mains = {placement.rank: self._main(job, placement, listener) for placement in placements}
            return local.fork_ranks(mains, job_timeout(job))

    def _check(self, job: Job) -> tuple[int, DryRun | None]:
        """Also downloads, lists and caches. Forked ranks then share one copy of what it read."""
        placement = self._process.placement
        process = self._process.for_own_rank(placement)
        torch.set_num_threads(1)
        with (
            JobLog(job.folder.path).listening(is_leader=True) as job_log,
            process.watched(job_timeout(job)),
            process.watchdog.during("building the job"),
        ):
            runner = self._make_runner(job, process)
            require_working(runner.backend)
            count = runner.backend.local_ranks(placement) if placement.launcher == OWN else 1
            needs_mpiexec = runner.backend.starts_through_mpiexec and count > 1
            with silenced(needs_mpiexec):  # Its rank 0 will say the same.
                source = runner.build(count, None)
        shared = source if source and source.is_cheap_to_send() else None
        return count, None if needs_mpiexec else DryRun(shared, job_log.lines)

    def _through_mpiexec(self, job: Job) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="ddp-suite-") as folder:
            Path(folder, "job").write_bytes(pickle.dumps((job, self._make_runner)))
            command = [sys.executable, "-m", __name__, folder, *sys.path]
            return local.mpiexec_ranks(self._count, command, Path(folder, "outcome"))

    def _fork_launched_rank(self, job: Job, rendezvous: Rendezvous) -> Outcome:
        """A launcher ends the job when one of its processes dies, so each only watches a rank."""
        placement = self._process.placement
        store = rendezvous.new_store()

        def has_failed_elsewhere() -> bool:
            self._process.watchdog.note("watching its rank")
            return store.check(["failed"])

        mains = {placement.rank: self._main(job, placement, rendezvous)}
        own = local.fork_ranks(mains, job_timeout(job), has_failed_elsewhere)
        if not own.is_finished:
            store.set("failed", "")
        return Outcome.of_all(list(map(Outcome.from_json, rendezvous.all_gather(own.to_json()))))

    def _main(
        self, job: Job, placement: Placement, parents: socket.socket | Rendezvous
    ) -> Callable[[], Outcome]:
        process = self._process.for_own_rank(placement)
        return partial(_own_rank, job, self._make_runner, process, self._dry_run, parents)


def _own_rank(
    job: Job,
    make_runner: MakeRunner,
    process: Process,
    dry_run: DryRun | None = None,
    parents: socket.socket | Rendezvous | None = None,
) -> Outcome:
    log_to_console(process.placement.is_leader)
    try:
        process.meet(*rendezvous_settings(flatten(job.config)), parents)
        return run_rank(job, make_runner, process, dry_run)
    except JobError as error:
        log.error("%s", error)
        return Outcome.of_error(error)
    finally:
        process.close()


def _mpiexecs_rank(folder: Path) -> Outcome:
    process = Process()
    if process.placement.world_size == 1:
        log.error("%s did not tell its processes their ranks.", local.find_mpiexec())
        return Outcome("refused")
    if process.placement.is_leader:
        process.outcome_file = folder / "outcome"
    job, make_runner = pickle.loads((folder / "job").read_bytes())
    outcome = _own_rank(job, make_runner, process)
    process.leave(outcome)
    return outcome


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    sys.exit(_mpiexecs_rank(Path(sys.argv[1])).exit_status)
