"""Against real stores: SQLite, and an `mlflow server` on loopback."""

import getpass
import http.client
import http.server
import json
import os
import shutil
import signal
import threading
import urllib.request
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import kit
import mlflow
import numpy as np
import psutil
import pytest
import torch
from harness import BIN, TINY, Run, Shell, free_port, runs_in, trouble, wait_until
from tracked import JOB, PATIENT, assert_mirrors, client_for, points, runs_of

from ddp_suite import models
from ddp_suite.runs.credentials import hide_credentials
from ddp_suite.tracking.destination import Destination


class Server:
    def __init__(self, shell, store):
        self.shell, self.store, self.port = shell, store, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        options = [
            "--host=127.0.0.1",
            f"--port={self.port}",
            "--workers=1",
            f"--backend-store-uri={self.store}",
        ]
        self.command = self.shell.spawn(
            BIN / "mlflow", "server", *options, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        )
        self.command.wait_for(self.answers)
        return self

    def answers(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=5):
            return True
        return False

    def signal(self, number):
        os.killpg(self.command.pid, number)


@pytest.fixture(scope="module")
def swept(module_shell):
    """The default store, after a sweep."""
    job = [override for override in JOB if override != "~callbacks.plots"]
    runs = module_shell.sweep(*job, "optimizer.lr=0.01,0.1", "seed=1,2", PATIENT)
    return SimpleNamespace(runs=runs, uri=f"sqlite:///{module_shell.folder}/mlflow.db")


@pytest.fixture(scope="module")
def server(module_shell, swept):
    return Server(module_shell, swept.uri).start()


@pytest.fixture
def served(server, request):
    """Overrides that send a test's runs to an experiment of its own."""
    return [f"mlflow.tracking_uri={server.uri}", f"mlflow.experiment={request.node.name}", PATIENT]


@pytest.mark.slow
def test_a_sweep_is_a_parent_with_a_child_per_job_and_the_server_shows_it(swept, server):
    client = client_for(server.uri)
    (parent,) = [run for run in runs_of(client) if "mlflow.parentRunId" not in run.data.tags]
    children = {run.info.run_id: run for run in runs_of(client) if run.info.run_id != parent.info.run_id}
    assert sorted(run.info.run_name for run in children.values()) == [
        "0 lr=0.01 seed=1",
        "1 lr=0.01 seed=2",
        "2 lr=0.1 seed=1",
        "3 lr=0.1 seed=2",
    ]
    assert (parent.info.status, [f.path for f in client.list_artifacts(parent.info.run_id)]) == (
        "FINISHED",
        ["report.html", "summary.csv"],
    )
    assert len(swept.runs) == 4
    assert f"mlflow ui --backend-store-uri {swept.uri}" in swept.runs[0].output
    for run in swept.runs:
        assert_mirrors(client, run)
        data = children[run.result["mlflow_run_id"]].data
        assert data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert {
            "model": "small_cnn",
            "dataset": "digits",
            "device": "cpu",
            "world_size": "2",
        }.items() <= data.tags.items()
        assert f"optimizer.lr={data.params['optimizer.lr']} seed={data.params['seed']}" == run.result["name"]
        assert data.metrics["test_accuracy"] == run.result["test"]["accuracy"]
        assert {"step_grad_norm", "peak_memory_mib", "images_per_second", "seconds_sync"} <= set(data.metrics)
    assert {"curves.png", "confusion.png"} <= {
        f.path for f in client.list_artifacts(run.result["mlflow_run_id"])
    }


@pytest.mark.slow
def test_what_the_ui_shows_is_filled_in(swept):
    client, run = client_for(swept.uri), swept.runs[0]
    tracked = client.get_run(run_id := run.result["mlflow_run_id"])
    kind = client.get_experiment(tracked.info.experiment_id).tags["mlflow.experimentKind"]
    assert (kind, tracked.data.tags["mlflow.user"]) == ("custom_model_development", getpass.getuser())
    assert "error" not in tracked.data.tags
    ((name, digest),) = [(used.dataset.name, used.dataset.digest) for used in tracked.inputs.dataset_inputs]
    assert (name, digest) == ("digits", run.result["content_fingerprint"])
    assert points(client, run_id, "best_val_loss") == [(0, run.result["val"]["loss"])]
    assert points(client, run_id, "images_per_second") == [(0, run.result["images_per_second"])]
    assert points(client, run_id, "epoch") == [(1, 1), (2, 2)]
    assert points(client, run_id, "step_epoch") == [(step, step / 4) for step in range(1, 9)]
    whole = client.get_run(tracked.data.tags["mlflow.parentRunId"])
    assert [used.dataset.digest for used in whole.inputs.dataset_inputs] == [digest]
    parent = whole.data
    best = Run(Path(parent.tags["best_job"])).result
    assert parent.metrics["best_val_accuracy"] == max(run.result["val"]["accuracy"] for run in swept.runs)
    assert parent.metrics["test_loss"] == best["test"]["loss"]
    assert parent.tags["mlflow.note.content"].startswith("\\#1 (optimizer.lr=0.")


@pytest.mark.slow
def test_the_printed_link_opens_the_verdict_under_model_training(swept, server, browser):
    link = swept.runs[0].output.partition("Open: http://127.0.0.1:5000")[2].split()[0]
    page = browser.new_page()
    page.route(lambda url: not url.startswith(server.uri), lambda route: route.abort())
    page.goto(server.uri + link, timeout=120_000)
    page.get_by_text(", with val accuracy").first.wait_for(timeout=120_000)
    assert page.get_by_text("Model registry").count()  # The GenAI view has no such link.


@pytest.mark.parametrize(
    "uri, address",
    [
        ("https://me:hunter2@host:8443/mlflow/", "https://host:8443/mlflow"),
        ("postgresql://host/runs", "http://127.0.0.1:5000"),
        ("databricks", None),
    ],
)
def test_where_the_ui_is(uri, address):
    assert Destination(tracking_uri=uri).ui_address == address


@pytest.mark.slow
def test_the_final_scores_of_an_extended_run_are_the_latest_and_are_sent_once(shell, swept):
    client = client_for(swept.uri)
    run = shell.train(*JOB, PATIENT, f"mlflow.tracking_uri={swept.uri}", "mlflow.experiment=extended")
    run_id, before = run.result["mlflow_run_id"], shutil.copytree(run.path, shell.folder / "before")
    client.log_metric(run_id, "test_loss", 9, step=8)  # Where the first release put it.
    run = shell.resume(run, "trainer.epochs=3")
    shell.run("upload", run.path, before, run.path)
    shown = client.get_run(run_id).data.metrics
    assert (shown["best_val_loss"], shown["test_loss"]) == tuple(
        run.result[s]["loss"] for s in ("val", "test")
    )
    assert [step for step, _ in points(client, run_id, "best_val_loss")] == [0, 0]


@pytest.mark.slow
def test_a_run_records_how_to_repeat_it(swept):
    environment = json.loads((swept.runs[0].path / "environment.json").read_text())
    assert "optimizer.lr=0.01,0.1" in environment["command"]
    assert environment["packages"]["mlflow"] == mlflow.__version__
    assert environment["hardware"]["cores"] == os.cpu_count()
    assert len({run.result["data_fingerprint"] for run in swept.runs}) == 1


@pytest.mark.slow
def test_the_true_status_and_one_run_with_no_doubled_points_across_resumes(shell, server, served, request):
    client = client_for(server.uri)
    run = shell.train(*JOB, *served, *trouble("SIGTERM", 3), status=143)
    assert_mirrors(client, run, "KILLED")
    (shell.folder / "troubled").unlink()
    run = shell.resume(run, "callbacks.trouble.action=SIGKILL", "callbacks.trouble.step=7", status=1)
    assert_mirrors(client, run, "FAILED")
    run = shell.resume(run, "backend.timeout=99")
    assert run.result["resumed_at_steps"] == [3, 4]
    assert_mirrors(client, run)
    (tracked,) = runs_of(client, request.node.name)
    assert "error" not in tracked.data.tags
    assert (tracked.info.run_name, tracked.data.tags["resumed.backend.timeout"]) == (
        "small_cnn-digits-2xcpu",
        "99",
    )


@pytest.mark.slow
def test_a_job_that_is_killed_whole_is_not_left_running(shell, server, served, request):
    command = shell.start("train", *JOB, *served, *trouble("pause", 5), "hydra.run.dir=run")
    command.wait_for((shell.folder / "troubled").exists)
    os.killpg(command.pid, signal.SIGKILL)
    client = client_for(server.uri)
    wait_until(
        lambda: [run.info.status for run in runs_of(client, request.node.name)] == ["FAILED"], pause=0.5
    )
    assert Run(shell.folder / "run").result["status"] == "failed"


@pytest.mark.slow
def test_an_absent_server_and_its_password(shell, server, served):
    absent = f"mlflow.tracking_uri=http://someone:hunter2@127.0.0.1:{free_port()}"
    arguments = [
        "train",
        "-m",
        *JOB,
        *served[1:],
        absent,
        "mlflow.wait_seconds=1",
        "seed=1,2",
        "hydra.sweep.dir=sweep",
    ]
    output = shell.run(*arguments, env={"MLFLOW_TRACKING_PASSWORD": "hunter2"}).output
    assert "MLflow does not have everything" in output
    shell.run("upload", "sweep", served[0])
    client = client_for(server.uri)
    for run in runs_in(shell.folder / "sweep"):
        assert_mirrors(client, run)
        tracked = client.get_run(run.result["mlflow_run_id"])
        assert client.get_run(tracked.data.tags["mlflow.parentRunId"]).info.status == "FINISHED"
        assert "hunter2" not in str(tracked)
    assert not [
        file for file in shell.folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()
    ]


@pytest.mark.slow
@pytest.mark.floors
def test_long_values_many_keys_odd_names_system_metrics_and_a_logged_model(shell, server, served):
    photos = kit.write_photos(
        shell.folder / "photos", 4, {"a$b$ <c>%": (200, 50, 50), "日本 (1)": (50, 50, 200)}
    )
    tags = ",".join(f"key{number}:{number}" for number in range(130))
    job = [
        f"dataset.root={photos}",
        "dataset=folder",
        "trainer.epochs=1",
        f"+mlflow.tags={{{tags},long:{'x' * 9000}}}",
    ]
    job += [
        "mlflow.system_metrics=true",
        "mlflow.log_model=true",
        "loss.class_weights={}",
        "mlflow.tags.a$b=c",
    ]
    run = shell.train(*job, *served)
    tracked = client_for(server.uri).get_run(run.result["mlflow_run_id"])
    assert (tracked.info.status, tracked.data.tags["key129"], tracked.data.tags["a_b"]) == (
        "FINISHED",
        "129",
        "c",
    )
    assert tracked.data.params["mlflow.tags.long"] == "x" * 5000
    assert 0 < tracked.data.metrics["system/system_memory_usage_percentage"] < 100
    model, images = (
        models.small_cnn(num_classes=2, in_channels=3).eval(),
        np.random.RandomState(0).randn(5, 3, 16, 16).astype(np.float32),
    )
    model.load_state_dict(run.weights("best"))
    logged = mlflow.pyfunc.load_model(f"runs:/{tracked.info.run_id}/model").predict(images)
    assert logged == pytest.approx(model(torch.from_numpy(images)).detach().numpy(), abs=1e-4)


class FailsOnce(http.server.BaseHTTPRequestHandler):
    """Stands before the server, and turns away the first request that sends metrics."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if b'"metrics"' in body and not self.server.has_failed:
            self.server.has_failed, status, answer = True, 501, b"{}"  # One that the client does not repeat.
        else:
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.real_port, timeout=60)) as real:
                real.request(self.command, self.path, body, {"Content-Type": "application/json"})
                response = real.getresponse()
                status, answer = response.status, response.read()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_PUT = do_PATCH = do_GET


@pytest.mark.slow
def test_a_request_that_fails_in_the_last_round_is_made_again(shell, server, served):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FailsOnce) as gate:
        gate.real_port, gate.has_failed = server.port, False
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        run = shell.train(*JOB, *served, f"mlflow.tracking_uri=http://127.0.0.1:{gate.server_port}")
        gate.shutdown()
    assert gate.has_failed and "does not have everything" not in run.output
    assert_mirrors(client_for(server.uri), run)


@pytest.mark.slow
def test_odd_metric_names_are_sent_and_the_users_earlier_files_are_not(shell, server, served):
    shell.write({"run/patients.csv": "name"})
    run = shell.train(*JOB, *served, "task._target_=kit.LogsOddNames")
    client = client_for(server.uri)
    tracked = client.get_run(run.result["mlflow_run_id"])
    assert tracked.info.status == "FINISHED"
    assert {"train_acc_1", "step_acc_1", "train_aux/loss", "train_a__b"} <= set(tracked.data.metrics)
    sent = {file.path for file in client.list_artifacts(tracked.info.run_id)}
    assert "predictions.csv" in sent and "patients.csv" not in sent


@pytest.mark.slow
@pytest.mark.floors
def test_a_project_that_was_renamed_keeps_all_its_artifacts_and_its_runs(tmp_path):
    (old := tmp_path / "old name").mkdir()
    with closing(Shell(old)) as shell:
        shell.train(*JOB, PATIENT, "trainer.max_steps=2")
    with closing(Shell(new := old.rename(tmp_path / "new name"))) as shell:
        resumed = shell.resume(Run(new / "run"), "trainer.max_steps=null")
        later = shell.train(*JOB, PATIENT, into="later")
    assert list(tmp_path.iterdir()) == [new]
    client = client_for(f"sqlite:///{new}/mlflow.db")
    assert [run.info.artifact_uri.startswith(new.as_uri()) for run in runs_of(client)] == [True, True]
    assert_mirrors(client, later)
    assert client.get_run(resumed.result["mlflow_run_id"]).data.metrics["epoch"] == 2


@pytest.mark.slow
def test_a_deleted_experiment_is_explained(shell, server, served, request):
    client = client_for(server.uri)
    client.delete_experiment(client.create_experiment(request.node.name))
    assert "was deleted. Run `mlflow experiments restore" in shell.train(*JOB, *served).output


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["freezes", "dies"])
def test_a_server_that_fails_mid_run_costs_a_warning_and_upload_sends_the_rest(
    shell, server, served, request, fate
):
    """The last test that uses the server."""
    client, run = client_for(server.uri), Run(shell.folder / "run")
    job = [*JOB, *served, *trouble("pause", 5), "mlflow.wait_seconds=2", "hydra.run.dir=run"]
    command = shell.start("train", *job)
    command.wait_for(lambda: any(run.data.metrics for run in runs_of(client, request.node.name)), pause=0.5)
    server.signal(signal.SIGSTOP if fate == "freezes" else signal.SIGKILL)
    try:
        (shell.folder / "go-on").touch()
        output = command.wait().output
    finally:
        if fate == "freezes":
            server.signal(signal.SIGCONT)
    assert f"ddp-suite upload {run.path}" in output
    assert run.result["status"] == "finished"
    copy = Run(shutil.copytree(run.path, shell.folder / "copied"))
    uri, experiment = (server.uri, request.node.name) if fate == "freezes" else (server.store, "elsewhere")
    shell.run("upload", copy.path, run.path, f"mlflow.tracking_uri={uri}", f"mlflow.experiment={experiment}")
    client = client_for(uri)
    assert len(runs_of(client, experiment)) == 1
    assert_mirrors(client, copy)


@pytest.mark.slow
def test_three_jobs_meet_a_new_database_in_a_folder_given_as_uri(shell):
    job = [*JOB, "backend.nproc=1", "mlflow.tracking_uri=./new store", "mlflow.experiment=new", PATIENT]
    for command in [shell.start("train", *job) for _ in range(3)]:
        assert f"'sqlite:///{shell.folder}/new store/mlflow.db'" in command.wait().output
    client = client_for(f"sqlite:///{shell.folder}/new store/mlflow.db")
    assert len(runs_of(client, "new")) == 3
    for run in runs_in(shell.folder / "outputs"):
        assert_mirrors(client, run)
    assert sorted(path.name for path in shell.folder.glob("[!.]*")) == ["new store", "outputs"]


def test_tracking_can_be_off(shell):
    run = shell.train(*TINY)
    assert run.result["mlflow_run_id"] is None
    assert [path.name for path in shell.folder.glob("[!.]*")] == ["run"]


def test_sqlite_on_a_network_file_system_is_explained(monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in (("/", "ext4"), ("/project", "lustre"))
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert (
        "network file system (lustre)"
        in Destination(tracking_uri="sqlite:////project/a/mlflow.db").warnings()[0]
    )
    assert not Destination(tracking_uri="sqlite:////project2/mlflow.db").warnings()


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://u:ab/SECRET@db/m",
        "https://SECRET@host",
        "http://u:SECRET@h:1/p",
        "mysql://h/d?sslpassword=SECRET",
    ],
)
def test_credentials_are_hidden_in_any_form_and_plain_uris_stay(uri):
    assert "SECRET" not in hide_credentials(uri)
    for plain in ("sqlite:////home/me@lab/mlflow.db", "http://host:5000/a@b"):
        assert hide_credentials(plain) == plain


@pytest.mark.slow
def test_upload_gives_credentials_only_to_a_named_server(shell):
    shell.train(*TINY, f"mlflow.tracking_uri=http://127.0.0.1:{free_port()}")
    output = shell.run("upload", "run", env={"MLFLOW_TRACKING_TOKEN": "secret"}, status=1).output
    assert "only to a server that you name" in output


@pytest.mark.slow
def test_a_restart_stays_in_one_run(shell):
    run = shell.train(*JOB, PATIENT, "backend.restarts=1", *trouble("SIGKILL", 6))
    client = client_for(f"sqlite:///{shell.folder}/mlflow.db")
    assert [tracked.data.tags["restarts"] for tracked in runs_of(client)] == ["1"]
    assert_mirrors(client, run)


@pytest.mark.slow
def test_copies_that_are_resumed_apart_get_runs_of_their_own_and_a_moved_folder_keeps_its_run(shell):
    original = shell.train(*JOB, PATIENT, "trainer.epochs=1")
    first_id = original.result["mlflow_run_id"]
    near, far = (Run(shutil.copytree(original.path, shell.folder / name)) for name in ("near", "far"))
    shell.resume(near, "trainer.epochs=3")
    moved = shell.resume(Run(original.path.rename(shell.folder / "moved")), "trainer.epochs=2")
    moved = Run(moved.path.rename(shell.folder / "on another host"))
    shell.resume(far, "trainer.epochs=4")
    shell.run("upload", moved.path, near.path, far.path)
    client = client_for(f"sqlite:///{shell.folder}/mlflow.db")
    assert moved.result["mlflow_run_id"] == first_id and len(runs_of(client)) == 3
    for run in (near, moved, far):
        assert_mirrors(client, run)


@pytest.mark.slow
def test_upload_sends_each_run_to_its_own_store(shell):
    runs = {
        name: shell.train(*JOB, "mlflow.enabled=false", f"mlflow.tracking_uri={name}.db", into=name)
        for name in "ab"
    }
    shell.run("upload", "a", "b")
    for name, run in runs.items():
        assert_mirrors(client_for(f"sqlite:///{shell.folder}/{name}.db"), run)


@pytest.mark.slow
def test_a_working_folder_with_signs_that_uris_and_configs_use(tmp_path):
    (folder := tmp_path / "50%20off? #1 ${b}").mkdir()
    with closing(Shell(folder)) as shell:
        shell.run("train", *JOB, PATIENT, "trainer.epochs=1")
        run = shell.resume(runs_in(folder / "outputs")[0], "trainer.epochs=2")
        shell.run("evaluate", f"checkpoint={run.path}", "trust=true")
        assert len(shell.sweep(*TINY, "seed=1,2")) == 2
    assert list(tmp_path.iterdir()) == [folder]
    assert_mirrors(client_for(f"sqlite:///{shutil.copy(folder / 'mlflow.db', tmp_path)}"), run)
