"""Our part in Hydra's callbacks: a failed job ends no sweep, and Hydra writes no secret down."""

from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from ddp_suite.errors import JobError
from ddp_suite.runs.credentials import as_interpolations


class JobFailed(JobError):
    """What the task function raises once the user has been told."""

    objective = 0.0


class GoOnAfterFailure(Callback):
    """First in `hydra.callbacks`, so that Hydra calls it last. The sweeper gets the worst possible score."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Hydra goes on to save this very object, in which a file may have put a secret."""
        raw: Any = OmegaConf.to_container(config)
        raw["hydra"] = {key: raw["hydra"][key] for key in ("launcher", "job")}
        with read_write(config.hydra):
            _apply_changes(config, raw, as_interpolations(raw))

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.on_run_start(config)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        if config.hydra.mode == RunMode.MULTIRUN:
            self.on_run_end(config, job_return=job_return)

    def on_run_end(self, config: DictConfig, **kwargs: Any) -> None:
        if (job := kwargs["job_return"]).status == JobStatus.FAILED:
            job.status = JobStatus.COMPLETED  # First, since reading a failed job's value raises it.
            if isinstance(job.return_value, JobFailed):
                job.return_value = job.return_value.objective
            else:
                job.status = JobStatus.FAILED


def _apply_changes(node: DictConfig, old: dict[str, Any], new: dict[str, Any]) -> None:
    for key in (key for key in new if new[key] != old[key]):
        if isinstance(new[key], dict):
            _apply_changes(node[key], old[key], new[key])
        else:
            node[key] = new[key]
