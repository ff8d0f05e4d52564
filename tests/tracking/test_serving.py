"""The manual's page on fine-tuning, run as it stands, and the model that it serves."""

import csv
import json
import re
import shlex
import socket
import sys

import kit
import mlflow
import pytest
import safetensors.torch
from harness import BIN, REPOSITORY, TINY, Run, examples, free_port
from PIL import Image

PAGE = "docs/finetuning.md"
# In place of the download, and smaller.
QUICK = ["weights=start.safetensors", "dataset.image_size=32", "trainer.epochs=2", "trainer.batch_size=8"]
QUICK += ["backend.nproc=1", "backend.precision=fp32", "model.name=test_resnet", "mlflow.wait_seconds=120"]


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.mark.slow
def test_the_page_from_the_table_to_curl(shell):
    timm = pytest.importorskip("timm")
    safetensors.torch.save_file(
        timm.create_model("test_resnet").state_dict(), shell.folder / "start.safetensors"
    )
    lines, scans = ["file,label,patient"], shell.folder / "scans"
    scans.mkdir()
    for number, file in enumerate(
        sorted(kit.write_photos(shell.folder / "all", 10, size=(90, 70)).rglob("*.png"))[6:]
    ):
        Image.open(file).save(scans / f"{number:04}.jpg")
        lines.append(f"{number:04}.jpg,{file.parent.name},{number // 2}")
    shell.write(examples(PAGE) | {"scans/labels.csv": "\n".join(lines)})
    port, page = free_port(), (REPOSITORY / PAGE).read_text()
    *ours, serve, post = re.findall(r"(?s)```sh\n(.*?)```", page.replace("5001", str(port)))
    for command in ours:
        output = shell.run(*shlex.split(command)[1:], *QUICK).output
    run, env = Run(shell.folder / "outputs/scans"), {"PATH": f"{BIN}:{shell.environment['PATH']}"}
    assert f"runs:/{run.result['mlflow_run_id']}/classifier, registered as scans" in output
    server = shell.spawn("bash", "-c", serve, env=env)
    shell.run("predict", "checkpoint=outputs/scans", "input=scans", "output=said.csv")
    said = list(csv.DictReader((shell.folder / "said.csv").open()))
    server.wait_for(lambda: is_listening(port), pause=0.2)
    (answer,) = json.loads(shell.spawn("bash", "-c", post, env={"NO_PROXY": "127.0.0.1"}).wait().output)[
        "predictions"
    ]
    assert answer == {
        "label": said[1]["label"],
        "confidence": pytest.approx(float(said[1]["confidence"]), abs=1e-4),
    }
    assert (
        "Cannot read image 0"
        in shell.spawn("bash", "-c", post.replace("0001.jpg", "labels.csv")).wait().output
    )
    server.kill()

    shell.run("upload", "outputs/scans")
    client = mlflow.MlflowClient(f"sqlite:///{shell.folder}/mlflow.db")
    tracked = client.get_run(run.result["mlflow_run_id"])
    (model,), (version,) = (
        client.search_logged_models([tracked.info.experiment_id]),
        client.search_model_versions(),
    )
    assert (model.name, model.source_run_id, version.source) == (
        "classifier",
        tracked.info.run_id,
        model.model_uri,
    )
    assert {m.key: m.value for m in model.metrics}["best_val_macro_f1"] == run.result["val"]["macro_f1"]
    assert len(client.get_metric_history(tracked.info.run_id, "best_val_macro_f1")) == 1
    assert {"predictions.csv", "mistakes.png"} <= {a.path for a in client.list_artifacts(tracked.info.run_id)}

    needs = set(re.findall(r"(?m)^[\w-]+", (run.path / "classifier/requirements.txt").read_text()))
    code = "\n".join(file.read_text() for file in run.path.glob("classifier/code/**/*.py"))
    imported = set(re.findall(r"(?m)^ *(?:from|import) (?!ddp_suite)(\w+)[\w.]*(?: import | as |$)", code))
    assert "torch" in imported and imported - sys.stdlib_module_names - needs == {"PIL"}

    shell.write({"colleague.py": COLLEAGUE})
    uri = f"runs:/{tracked.info.run_id}/classifier"
    output = shell.spawn(sys.executable, "colleague.py", uri, *(row["path"] for row in said)).wait().output
    assert json.loads(output.splitlines()[-1]) == 2 * [row["label"] for row in said]


COLLEAGUE = """
import base64, json, sys
sys.modules.update(dict.fromkeys(["ddp_suite", "timm", "hydra"]))  # Importing them fails.
import mlflow, pandas
mlflow.set_tracking_uri("sqlite:///mlflow.db")
model, files = mlflow.pyfunc.load_model(sys.argv[1]), [open(path, "rb").read() for path in sys.argv[2:]]
forms = (files, [base64.b64encode(content).decode() for content in files])
answers = [model.predict(pandas.DataFrame({"image": form})) for form in forms]
print(json.dumps([label for answer in answers for label in answer["label"]]))
"""


@pytest.mark.slow
def test_a_model_that_cannot_be_traced_costs_a_warning(shell):
    net = "class Net(kit.PlainNet):\n def forward(self, x): return super().forward(x if x.mean() > 0 else -x)"
    shell.write({"mine.py": f"import kit\n{net}"})
    job = [
        *TINY,
        "mlflow.enabled=true",
        "mlflow.log_model=true",
        "model=mnist_cnn",
        "model._target_=mine.Net",
    ]
    run = shell.train(*job)
    assert "MLflow gets no classifier" in run.output and "Traceback" not in run.output
    assert run.result["status"] == "finished" and len(run.output.splitlines()) < 30
    assert not (run.path / "classifier").exists()
