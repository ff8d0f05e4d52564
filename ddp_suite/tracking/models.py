"""A run's classifier as one of MLflow's logged models, and as a version in its registry."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from mlflow import MlflowClient, MlflowException, set_tracking_uri
from mlflow.entities import LoggedModelOutput, Metric, Run

from ddp_suite.errors import UserError

NAME = "classifier"
_CONTENT_TAG = "ddp_suite.content"


def log_classifier(client: MlflowClient, run: Run, folder: Path, metrics: list[Metric], step: int) -> str:
    """Returns its id. Sending the same folder again logs no second one."""
    if any(path.is_symlink() for path in (folder, *folder.rglob("*"))):
        raise UserError(f"{folder} holds a link, which is not followed")
    content = hashlib.sha256((folder / "MLmodel").read_bytes()).hexdigest()
    run_id = run.info.run_id
    for model in client.search_logged_models(
        [run.info.experiment_id], f"tags.`{_CONTENT_TAG}` = '{content}'"
    ):
        if model.source_run_id == run_id:
            break
    else:
        tags = {_CONTENT_TAG: content}
        model = client.create_logged_model(run.info.experiment_id, NAME, run_id, tags, run.data.params)
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step)])
    if str(model.status) != "READY":
        set_tracking_uri(client.tracking_uri)  # Artifacts on a server are found through the global one.
        client.log_model_artifacts(model.model_id, str(folder))
        own = [Metric(m.key, m.value, m.timestamp, m.step, model_id=model.model_id) for m in metrics]
        client.log_batch(run_id, metrics=own)
        client.finalize_logged_model(model.model_id, "READY")
    return str(model.model_id)


def register(client: MlflowClient, name: str, run_id: str, model_id: str) -> None:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    set_tracking_uri(client.tracking_uri)  # The registry looks the model up through the global one.
    # Databricks stores the path of the model's files as the source.
    if not any(model_id in source for source in _sources(client, name)):
        client.create_model_version(name, f"models:/{model_id}", run_id, model_id=model_id)


def _sources(client: MlflowClient, name: str) -> Iterator[str]:
    """Unity Catalog searches versions by name alone. A query cannot escape a quote."""
    quote = next((mark for mark in "'\"" if mark not in name), None)
    query = f"name = {quote}{name}{quote}" if quote else None
    token = None
    while True:
        page = client.search_model_versions(query, page_token=token)
        yield from (version.source or "" for version in page if version.name == name)
        if not (token := page.token):
            return
