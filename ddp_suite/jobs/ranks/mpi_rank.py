"""The program that `mpiexec` starts when a command runs its own ranks for `backend=cpu_mpi`."""

import json
import sys
from pathlib import Path

from ddp_suite.errors import JobError
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log
from ddp_suite.launch import launched
from ddp_suite.launch.importing import importing_for_good
from ddp_suite.launch.local import find_mpiexec
from ddp_suite.launch.placement import detect
from ddp_suite.tracking import background


def main() -> int:
    job, placement = Job(**json.loads(Path(sys.argv[1]).read_text())), detect()
    if not placement or placement.world_size == 1:
        log.error("%s did not tell its processes their ranks.", find_mpiexec())
        return 2
    if placement.is_leader and job.kind == "train" and job.config["mlflow"]["enabled"]:
        background.start()
    with importing_for_good():
        from ddp_suite.jobs.ranks.starting import run_job

    try:
        return run_job(job, lambda job: job)[1].exit_status
    except JobError as error:
        log.error("%s", error)
        return error.exit_status
    finally:
        background.finish()
        launched.leave()


if __name__ == "__main__":
    sys.exit(main())
