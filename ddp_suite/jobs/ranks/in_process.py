"""Training in the caller's own process, where a failure is raised and does not end it."""

from collections.abc import Callable

from ddp_suite.backends import Backend
from ddp_suite.jobs import resuming
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.outcome import announce_done, finish_tracking
from ddp_suite.jobs.ranks.agreement import agree_on_job, together
from ddp_suite.jobs.ranks.train import TrainingWork
from ddp_suite.launch import launched
from ddp_suite.launch.placement import Placement
from ddp_suite.launch.signals import StopRequest
from ddp_suite.runs.folder import Result
from ddp_suite.tracking.destination import Destination
from ddp_suite.training.checkpoint import Weights, find_checkpoint, load_checkpoint
from ddp_suite.training.recipe import Recipe


def train_in_process(
    job: Job, resume: bool, build_recipe: Callable[[Job], Recipe], backend: Backend, placement: Placement
) -> tuple[Result, Weights]:
    """The result, and the best weights if it finished. Bad input fails on all ranks alike."""
    settle, meeting = resuming.continued_run if resume else resuming.new_run, None
    if placement.world_size > 1:
        meeting = launched.meet(placement, backend.init_method, backend.timeout)
    job = agree_on_job(job, settle, meeting) if meeting else settle(job)
    together(meeting, lambda: backend.hardware.check_ranks(placement))
    work = together(meeting, lambda: TrainingWork(job, build_recipe(job), placement.is_leader))
    with StopRequest().listening() as stop, backend.start(placement, meeting) as runtime:
        try:
            exit_status = 0 if job.is_done else work.run(backend, runtime, stop)
        except Exception as error:
            if placement.is_leader:
                work.record_failure(f"{type(error).__name__}: {error}")
            raise
        result, weights = Result(), Weights()
        if placement.is_leader:
            if job.is_done:
                announce_done(job)
            finish_tracking([job.folder], Destination(**job.config["mlflow"]))
            result = job.folder.read_result()
            weights = {} if exit_status else load_checkpoint(find_checkpoint(job.folder.path))["model"]
        return runtime.team.share((result, weights))
