"""The metrics of one MLflow run."""

from mlflow.entities import Metric, Run

from ddp_suite.tracking.store import Store


class Points:
    """Sends a run only the points that it lacks, since MLflow can neither replace nor delete one."""

    def __init__(self, store: Store, run: Run) -> None:
        self._client = store.client
        self._run_id = run.info.run_id
        self._steps: set[tuple[str, int]] = set()
        self._times: set[tuple[str, int]] = set()
        self._last_step: dict[str, int] = {}
        for key in run.data.metrics:
            self._note(self._client.get_metric_history(self._run_id, key))

    def _note(self, points: list[Metric]) -> None:
        for point in points:
            self._steps.add((point.key, point.step))
            self._times.add((point.key, point.timestamp))
            self._last_step[point.key] = max(point.step, self._last_step.get(point.key, 0))

    def _send(self, points: list[Metric]) -> None:
        if points:
            self._client.log_batch(self._run_id, metrics=points)
            self._note(points)

    def send_curves(self, points: list[Metric]) -> None:
        """Steps after the last checkpoint are trained twice."""
        self._send(list({(p.key, p.step): p for p in points if (p.key, p.step) not in self._steps}.values()))

    def send_finals(self, points: list[Metric]) -> None:
        self._send([p for p in self.in_place(points) if (p.key, p.timestamp) not in self._times])

    def in_place(self, finals: list[Metric]) -> list[Metric]:
        """MLflow shows the value with the highest step, and a run may have finals at a step above 0."""
        return [Metric(p.key, p.value, p.timestamp, self._last_step.get(p.key, 0)) for p in finals]
