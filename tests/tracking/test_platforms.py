"""MLflow's variables, PostgreSQL, and stores that are not ours to interpret."""

import http.server
import json
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from harness import BIN, TRAIN, Run, Shell, free_port, runs_in, trouble
from tracked import JOB, PATIENT, assert_mirrors, client_for, runs_of

from ddp_suite.errors import UserError
from ddp_suite.runs.sweep import SweepFolder
from ddp_suite.tracking.destination import VARIABLES, Destination, settle_section, settle_uri
from ddp_suite.tracking.models import register
from ddp_suite.tracking.store import Store

SERIAL = [*JOB, "backend.nproc=1", PATIENT]
ARN = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/team"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return client_for(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db")


@pytest.fixture
def platform(store, shell, request):
    """The id of an experiment, in a store that the environment names."""
    shell.environment["MLFLOW_TRACKING_URI"] = store.tracking_uri
    return store.create_experiment(request.node.name, (shell.folder / "artifacts").as_uri())


def experiment_of(store, run):
    return store.get_experiment(store.get_run(run.result["mlflow_run_id"]).info.experiment_id)


@pytest.mark.slow
def test_the_variables_name_the_experiment_unless_our_key_does(shell, store, platform):
    by_id = shell.train(*SERIAL, env={"MLFLOW_EXPERIMENT_ID": platform}, into="id")
    assert experiment_of(store, by_id).experiment_id == platform
    named = {"MLFLOW_EXPERIMENT_NAME": "from outside"}
    assert experiment_of(store, shell.train(*SERIAL, env=named, into="name")).name == "from outside"
    own = shell.train(*SERIAL, "mlflow.experiment=ddp-suite", env=named | {"MLFLOW_EXPERIMENT_ID": platform})
    assert experiment_of(store, own).name == "ddp-suite"
    assert experiment_of(store, shell.resume(by_id, "trainer.epochs=3")).experiment_id == platform
    moved = shell.resume(by_id, "trainer.epochs=4", "mlflow.tracking_uri=other.db")
    assert experiment_of(client_for(f"sqlite:///{shell.folder}/other.db"), moved).name == "ddp-suite"


@pytest.mark.parametrize(
    "given, expected",
    [
        ({}, {"experiment": "a", "experiment_id": "7", "run_id": "r", "system_metrics": True}),
        ({"system_metrics": False}, {"run_id": "r", "system_metrics": False}),
        ({"experiment_id": "8"}, {"experiment": "ddp-suite", "experiment_id": "8", "run_id": None}),
        ({"tracking_uri": "other.db"}, {"experiment": "a", "experiment_id": None, "run_id": None}),
    ],
)
def test_what_the_variables_fill_in(monkeypatch, tmp_path, given, expected):
    for name, value in zip(
        [*VARIABLES.values(), "MLFLOW_TRACKING_URI"], ["a", "7", "r", "True", "a.db"], strict=True
    ):
        monkeypatch.setenv(name, value)
    assert expected.items() <= settle_section(given, tmp_path).items()


@pytest.mark.slow
def test_mlflow_run_gets_the_results_in_its_own_run(shell, store, platform):
    command = " ".join([*TRAIN, *(f"'{text}'" for text in SERIAL), "seed={seed}", "hydra.run.dir=../run"])
    project = {"entry_points": {"main": {"parameters": {"seed": "int"}, "command": command}}}
    shell.write({"project/MLproject": yaml.safe_dump(project)})
    options = ["--env-manager=local", f"--experiment-id={platform}", "-Pseed=3"]
    shell.spawn(BIN / "mlflow", "run", "project", *options).wait()
    (tracked,), run = store.search_runs([platform]), Run(shell.folder / "run")
    assert run.result["mlflow_run_id"] == tracked.info.run_id
    assert tracked.data.tags["mlflow.source.name"].endswith("project")
    assert_mirrors(store, shell.resume(run, "trainer.epochs=3"))
    shell.run("upload", "run")
    assert len(store.search_runs([platform])) == 1
    shell.run("upload", "run", "mlflow.tracking_uri=elsewhere.db")
    assert len(runs_of(client_for(f"sqlite:///{shell.folder}/elsewhere.db"))) == 1


@pytest.mark.slow
def test_a_sweep_takes_the_given_run_and_later_jobs_are_its_children(shell, store, platform):
    given = shell.environment["MLFLOW_RUN_ID"] = store.create_run(platform).info.run_id
    for run in [*shell.sweep(*SERIAL, "seed=1,2"), shell.train(*SERIAL)]:
        assert store.get_run(run.result["mlflow_run_id"]).data.tags["mlflow.parentRunId"] == given
    assert (
        len(store.search_runs([platform])) == 4 and "best_val_accuracy" in store.get_run(given).data.metrics
    )


@pytest.mark.slow
def test_of_jobs_that_come_at_once_one_takes_the_given_run(store, platform, tmp_path):
    given = store.create_run(platform).info.run_id
    jobs = [Store(Destination(tracking_uri=store.tracking_uri, run_id=given)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(
            lambda n: jobs[n].find_or_create_run(tmp_path / str(n), f"{n:032}", "job", None), range(4)
        )
        assert [run.info.run_id for run in found].count(given) == 1


def test_a_uri_with_a_password_never_gets_another_stores_ids(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "a.db")
    monkeypatch.setenv("MLFLOW_RUN_ID", "r")
    jobs = [settle_section({"tracking_uri": "http://me:secret@127.0.0.1:1"}, tmp_path) for _ in range(2)]
    assert [job["run_id"] for job in jobs] == [None, None]


NVML = """
from types import SimpleNamespace
class NVMLError(Exception): pass
nvmlInit = lambda: None
nvmlDeviceGetCount = lambda: 1
nvmlDeviceGetHandleByIndex = lambda index: index
nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(used=1e9, total=4e9)
nvmlDeviceGetUtilizationRates = lambda handle: SimpleNamespace(gpu=87)
nvmlDeviceGetPowerUsage = nvmlDeviceGetEnforcedPowerLimit = lambda handle: 1000
"""


@pytest.mark.slow
def test_system_metrics_include_a_stand_in_gpus(shell, store, platform):
    shell.write({"driver/pynvml.py": NVML})
    env = {"MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING": "true", "MLFLOW_EXPERIMENT_ID": platform}
    env["PYTHONPATH"] = f"{shell.folder / 'driver'}:{os.environ['PYTHONPATH']}"
    command, gpu = (
        shell.start("train", *SERIAL, *trouble("pause", 5), env=env),
        "system/gpu_0_utilization_percentage",
    )
    command.wait_for(lambda: any(gpu in run.data.metrics for run in store.search_runs([platform])), pause=0.5)
    (shell.folder / "go-on").touch()
    command.wait()
    metrics = store.search_runs([platform])[0].data.metrics
    assert metrics[gpu] == 87 and "system/cpu_utilization_percentage" in metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    "code, cause",
    [
        ("raise ImportError('a broken install')", "the sender crashed: ImportError: a broken install"),
        ("import os; os.kill(os.getpid(), 9)", "the sender was killed by SIGKILL"),
    ],
)
def test_a_crashed_sender_is_reported_with_its_error(shell, code, cause):
    shell.write({"broken/mlflow.py": code})
    run = shell.train(*SERIAL, env={"PYTHONPATH": f"{shell.folder / 'broken'}:{os.environ['PYTHONPATH']}"})
    assert cause in run.output and "ddp-suite upload" in run.output


def test_uris_that_are_not_ours_stay_as_they_are(tmp_path):
    for uri in (
        ARN,
        "databricks",
        "databricks://team",
        "azureml://host/mlflow/v1.0/x",
        "postgresql:///mlflow",
    ):
        assert settle_uri(uri, tmp_path) == uri
    assert settle_uri("databricks_runs", tmp_path) == f"sqlite:///{tmp_path}/databricks_runs/mlflow.db"
    with pytest.raises(UserError, match="needs its scheme"):
        settle_uri("tracker:5000/mlflow", tmp_path)


@pytest.mark.slow
def test_sagemaker_without_its_plugin_is_no_success(shell):
    output = shell.train(*SERIAL, f"mlflow.tracking_uri={ARN}").output
    assert "MLflow does not have everything" in output and ARN in output
    assert [path.name for path in shell.folder.glob("[!.]*")] == ["run"]


@pytest.mark.slow
def test_databricks_is_asked_for_an_experiment_in_the_users_home(shell):
    """A stand-in that only says who the user is."""
    asked = []

    class Workspace(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            is_known = self.path.endswith("/Me")
            body = json.dumps({"userName": "someone"} if is_known else {"error_code": "PERMISSION_DENIED"})
            self.send_response(200 if is_known else 403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Workspace) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"DATABRICKS_HOST": f"http://127.0.0.1:{server.server_port}", "DATABRICKS_TOKEN": "made-up"}
        shell.train(*SERIAL, "mlflow.tracking_uri=databricks", env=env | {"DATABRICKS_AUTH_TYPE": "pat"})
        server.shutdown()
    assert any(path.endswith("experiment_name=%2FUsers%2Fsomeone%2Fddp-suite") for path in asked), asked


@pytest.fixture
def postgres():
    pytest.importorskip("psycopg")
    if not (programs := max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)):
        pytest.skip("Debian's postgresql is not installed")
    # It refuses to run as root, and nobody else may enter pytest's folders.
    with tempfile.TemporaryDirectory() as folder, closing(Shell(Path(folder))) as shell:
        as_owner, port = [], free_port()
        if os.getuid() == 0:
            shutil.chown(folder, "postgres")
            as_owner = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
        shell.spawn(
            *as_owner, programs / "initdb", "-Ddata", "-Utester", "-Atrust", "-EUTF8", "--no-sync"
        ).wait()
        server = shell.spawn(
            *as_owner, programs / "postgres", "-Ddata", "-h127.0.0.1", f"-p{port}", "-k", "", "-F"
        )
        server.wait_for(lambda: "ready to accept" in server.output)
        yield f"postgresql+psycopg://tester@127.0.0.1:{port}/postgres"
        server.process.send_signal(3)
        server.wait(status=None)


@pytest.mark.slow
def test_four_jobs_meet_an_empty_postgresql_database_at_once(shell, postgres):
    """Each has a temporary folder of its own, as on four hosts: MLflow's own lock is a file there."""
    commands = []
    for number in range(4):
        (own := shell.folder / f"tmp{number}").mkdir()
        commands.append(
            shell.start("train", *SERIAL, env={"MLFLOW_TRACKING_URI": postgres, "TMPDIR": str(own)})
        )
    for command in commands:
        assert "does not have everything" not in command.wait().output
    client = client_for(postgres)
    assert len(runs_of(client)) == 4
    for run in runs_in(shell.folder / "outputs"):
        assert_mirrors(client, run)


@pytest.mark.slow
def test_a_sweep_gets_one_parent_from_a_store_whose_search_lags(store, platform, tmp_path, monkeypatch):
    sweep = SweepFolder(tmp_path)
    sweep.update(name="sweep", status="running")
    sweep.launch_folder("first").mkdir(parents=True)
    monkeypatch.setattr(type(store), "search_runs", lambda *_: [])
    destination = Destination(tracking_uri=store.tracking_uri)
    first, second = (Store(destination).sweep_run(sweep).info.run_id for _ in range(2))
    assert first == second
    store.delete_run(first)
    assert Store(destination).sweep_run(sweep).info.run_id != first


@pytest.mark.slow
@pytest.mark.parametrize("name", ["main.vision.flowers", "Ada's", "both ' and \""])
def test_a_model_is_registered_once_by_queries_that_unity_catalog_takes(store, platform, monkeypatch, name):
    from mlflow.utils._unity_catalog_oss_utils import parse_model_name

    def search(query, page_token):
        assert "." not in name or parse_model_name(query) == name
        return type(store).search_model_versions(store, query, max_results=1, page_token=page_token)

    monkeypatch.setattr(store, "search_model_versions", search)
    run_id = store.create_run(platform).info.run_id
    logged = [store.create_logged_model(platform, source_run_id=run_id).model_id for _ in range(2)]
    for model_id in 2 * logged:
        register(store, name, run_id, model_id)
    assert [int(version.version) for version in store.get_registered_model(name).latest_versions] == [2]
