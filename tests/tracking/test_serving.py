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
from harness import BIN, PLAIN_NET, REPOSITORY, TINY, Run, examples, free_port
from PIL import Image

from ddp_suite.runs.folder import RunFolder

PAGE = "docs/finetuning.md"
QUICK = ["backend.nproc=1", "backend.precision=fp32", "mlflow.wait_seconds=120"]
IN_PLACE_OF_DOWNLOADS = {"resnet18.a1_in1k": "local-dir:cnn", "facebook/dinov2-small": "vit"}


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.mark.slow
def test_the_page_from_the_photos_to_curl(shell):
    timm = pytest.importorskip("timm")
    pytest.importorskip("transformers")
    cnn = timm.create_model("test_resnet")
    cnn.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models._hub.save_for_hf(cnn, shell.folder / "cnn", safe_serialization=True)
    kit.write_transformer(shell.folder / "vit", "dinov2", headless=True)
    photos = kit.write_pictures(shell.folder / "photos", 20)
    Image.open(photos / "c0/0_0_1.png").save(shell.folder / "new.jpg")
    port, page = free_port(), (REPOSITORY / PAGE).read_text()
    for text, own in (IN_PLACE_OF_DOWNLOADS | {"5001": str(port)}).items():
        page = page.replace(text, own)
    *ours, serve, post = re.findall(r"(?s)```sh\n(.*?)```", page)
    audit, compare, fine_tune, predict, register = (shlex.split(command)[1:] for command in ours)
    shell.run(*audit, *QUICK, "model.name=local-dir:cnn")
    compared = shell.run(*compare, *QUICK).output
    assert "Features: 0 computed" in compared and re.search(
        r"model\.name .* images/s .* parameters", compared
    )
    assert "Features: 0 computed" in shell.run(*fine_tune, *QUICK, "trainer.epochs=2").output
    output = shell.run(*register).output
    run, env = Run(shell.folder / "outputs/photos"), {"PATH": f"{BIN}:{shell.environment['PATH']}"}
    assert f"runs:/{run.result['mlflow_run_id']}/classifier, registered as photos" in output
    server = shell.spawn("bash", "-c", serve, env=env)
    shell.run(*predict)
    (row,) = csv.DictReader((shell.folder / "labels.csv").open())
    shell.run("predict", "checkpoint=outputs/photos", "input=photos", "output=said.csv")
    said = list(csv.DictReader((shell.folder / "said.csv").open()))
    server.wait_for(lambda: is_listening(port), pause=0.2)
    (answer,) = json.loads(shell.spawn("bash", "-c", post, env={"NO_PROXY": "127.0.0.1"}).wait().output)[
        "predictions"
    ]
    assert answer == {key: row[key] for key in ("label", "label_2")} | {
        key: pytest.approx(float(row[key]), abs=1e-4) for key in ("confidence", "confidence_2")
    }
    assert (
        "Cannot read image 0" in shell.spawn("bash", "-c", post.replace("new.jpg", "said.csv")).wait().output
    )
    server.kill()

    shell.run(*register)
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
sys.modules.update(dict.fromkeys(["ddp_suite", "timm", "transformers", "hydra"]))  # Importing them fails.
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


@pytest.mark.slow
@pytest.mark.floors
def test_a_finished_run_is_registered_by_resuming_it_with_its_own_best_weights(shell):
    run = shell.train(*TINY, *PLAIN_NET)
    assert "mlflow.enabled=true" in shell.refuse("train", "resume=run", "mlflow.register_as=late")
    assert "trust=true" in shell.refuse("upload", "run", "mlflow.register_as=late")
    job = ["mlflow.enabled=true", "mlflow.register_as=late", "mlflow.wait_seconds=120"]
    assert "registered as late" in shell.resume(run, *job).output
    client = mlflow.MlflowClient(f"sqlite:///{shell.folder}/mlflow.db")
    assert [(v.name, v.run_id) for v in client.search_model_versions()] == [
        ("late", run.result["mlflow_run_id"])
    ]
    assert (run.path / "classifier/weights_hash.txt").read_text() == run.result["weights_hash"]
    assert not RunFolder(shell.resume(run, "trainer.epochs=5").path).has_current_classifier()


def test_the_pages_recipe_for_scans_is_composed_and_gets_as_far_as_its_data(refusal, shell):
    shell.write(examples(PAGE))
    assert "scans is not a folder" in refusal("experiment=scans")
