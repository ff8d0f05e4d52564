"""Refusing a typed key that the other settings leave without effect. `DataBuilder` has those of the data."""

from ddp_suite.errors import UserError
from ddp_suite.runs.config import flatten
from ddp_suite.runs.job import Job

_NEEDS = {
    "scheduler.warmup": "scheduler.warmup_epochs",
    "scheduler.warmup_start_factor": "scheduler.warmup_epochs",
    "mlflow.log_model": "mlflow.enabled",
    "mlflow.register_as": "mlflow.enabled",
}
"""Each key, and the one that must be on for it."""


def refuse_idle_keys(job: Job) -> None:
    values = flatten(job.config)
    for key, switch in _NEEDS.items():
        if key in job.typed and values.get(key) and not values.get(switch):
            raise UserError(
                f"{key} has no effect with {switch}={values.get(switch)}. Set that, or leave it out."
            )
