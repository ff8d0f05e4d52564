"""`adapt=probe`, and fine-tuning from its head."""

import csv
import json
import re
import shutil

import kit
import numpy as np
import pytest
import torch
import yaml
from harness import QUIET, SIMULATED_CUDA, contents, needs_simulated_gpu
from PIL import Image
from sklearn.linear_model import LogisticRegression

pytestmark = pytest.mark.slow
JOB = [*QUIET, "model=mnist_cnn", "model._target_=kit.SmallBackbone", "backend.precision=fp32"]
JOB += ["dataset.root=photos", "dataset.image_size=12", "dataset.mean=[0.5]", "dataset.std=[0.25]"]
JOB += ["dataset.fit=crop"]
PROBE = ["experiment=probe", *JOB, "backend.nproc=1"]
FINETUNE = ["experiment=finetune", *JOB, "backend.nproc=1", "trainer.epochs=2"]


@pytest.fixture(scope="module")
def probe(module_shell):
    for seed, (split, count) in enumerate({"train": 30, "val": 15, "test": 25}.items()):
        kit.write_pictures(module_shell.folder / "photos" / split, count, seed=seed, size=12, noise=250)
    return module_shell.train(*PROBE, "backend.threads=2", into="probe")


def computed(run):
    return int(re.search(r"Features: (\d+) computed", run.output)[1])


def predictions(path):
    return list(csv.DictReader(path.open()))


def test_it_predicts_what_a_script_does_with_the_same_penalty(probe, module_shell):
    backbone = torch.nn.Sequential(*list(kit.SmallBackbone())[:-1]).eval()
    found = {}
    for split in ("train", "test"):
        files = sorted((module_shell.folder / "photos" / split).rglob("*.png"))
        pixels = np.stack([np.array(Image.open(file))[:, 4:16] for file in files])
        found[split] = backbone(kit.normalised(pixels)).detach().numpy(), [file.parent.name for file in files]
    (train, labels), (test, _) = found.values()
    mean, scale = train.mean(0), np.sqrt(train.var(0) + train.var(0).mean())
    head = LogisticRegression(C=1 / (probe.result["probe_penalty"] * 90), tol=1e-7, max_iter=5000)
    expected = head.fit((train - mean) / scale, labels).predict((test - mean) / scale)
    said = [row["label"] for row in predictions(probe.path / "predictions.csv") if row["split"] == "test"]
    assert said == expected.tolist() and 0.5 < probe.result["test"]["accuracy"] < 1
    assert (probe.result["steps"], probe.result["trainable_parameters"], computed(probe)) == (0, 195, 210)
    assert "195 trainable" in probe.output and "chance" not in probe.output


def test_its_checkpoint_holds_the_whole_model_that_was_scored(probe, module_shell):
    module_shell.run("evaluate", "checkpoint=probe", "trust=true", "output=scored", "backend.nproc=1")
    scored = json.loads((module_shell.folder / "scored/evaluation.json").read_text())
    assert {key: scored[key] for key in probe.result["test"]} == pytest.approx(probe.result["test"], abs=1e-5)
    own = [float(row["confidence"]) for row in predictions(probe.path / "predictions.csv")[45:]]
    again = [float(row["confidence"]) for row in predictions(module_shell.folder / "scored/predictions.csv")]
    assert again == pytest.approx(own, abs=1e-4)


@pytest.mark.floors
def test_the_bits_are_the_same_on_any_rank_count_with_or_without_the_cache(probe, module_shell):
    fresh = module_shell.train(*PROBE, "backend.nproc=3", "loader.cache=false", into="three")
    cached = module_shell.train(*PROBE, "backend.nproc=2", "seed=5", into="two")
    assert (computed(fresh), computed(cached)) == (210, 0)
    for run in (fresh, cached):
        assert [run.result[key] for key in ("weights_hash", "val", "test", "temperature")] == [
            probe.result[key] for key in ("weights_hash", "val", "test", "temperature")
        ]


def test_features_follow_the_images_content_the_model_and_the_preprocessing(probe, module_shell):
    moved = shutil.copytree(module_shell.folder / "photos", module_shell.folder / "moved")
    Image.new("RGB", (20, 12), "red").save(moved / "train/c0/0_0_0.png")
    changes = {"dataset.root=moved": 1, "+model.pooling=Max": 210, "dataset.fit=pad": 210}
    for number, (change, count) in enumerate(changes.items()):
        run = module_shell.train(*PROBE, change, "backend.threads=2", into=f"changed{number}")
        assert computed(run) == count and run.result["images_per_second"] > 0


def test_folds_of_groups_with_several_labels_and_weights_share_the_features(probe, module_shell):
    files = sorted(
        shutil.copytree(module_shell.folder / "photos/train", module_shell.folder / "tags").rglob("*.png")
    )
    rows = [
        f"{file},{file.parent.name}{'|odd' * (file.parent.name != 'c0')},{n // 3}"
        for n, file in enumerate(files)
    ]
    module_shell.write({"tags/labels.csv": "\n".join(["file,label,patient", *rows])})
    job = [
        "dataset.root=tags",
        "task=multilabel",
        "loss.pos_weight=balanced",
        "dataset.folds=2",
        "dataset.fold=0,1",
    ]
    runs = module_shell.sweep(*PROBE, *job)
    assert runs[0].output.count("Features: 0 computed, 90 reused") == 2
    assert all(
        run.result["val"]["auc"] > 0.6 and "thresholds" in run.checkpoint("best")["task"] for run in runs
    )


def test_a_stopped_probe_goes_on_from_the_features_that_it_has(probe, module_shell):
    job = [*PROBE, "backend.nproc=2", "loader.cache_dir=other"]
    stopped = module_shell.train(*job, "trainer.time_limit=0.001", into="stopped", status=142)
    assert stopped.result["status"] == "interrupted" and "resume=" in stopped.output
    resumed = module_shell.resume(stopped, "trainer.time_limit=null")
    assert computed(resumed) <= 120 and resumed.result["weights_hash"] == probe.result["weights_hash"]


def test_a_finished_probe_is_neither_passed_off_as_another_nor_replaced(probe, module_shell):
    before = contents(probe.path)
    again = ["train", *PROBE, "+model.pooling=Max", "resume=auto", "hydra.run.dir=probe"]
    assert "model.pooling" in module_shell.refuse(*again)
    assert "weights=RUN_DIR" in module_shell.refuse("train", "resume=probe", "adapt=full", "trainer.epochs=5")
    assert "already finished" in module_shell.resume(probe, "trainer.epochs=50").output
    assert contents(probe.path) == before


def test_fine_tuning_that_falls_to_chance_says_so_and_keeps_the_probe(probe, module_shell):
    run = module_shell.train(*FINETUNE, "optimizer.lr=1000", "optimizer.weight_decay=0.001", into="ruined")
    assert (run.result["best_epoch"], run.result["weights_hash"]) == (0, probe.result["weights_hash"])
    assert run.result["val"] == pytest.approx(probe.result["val"], abs=1e-5)
    assert "fell to chance" in run.output and "The best weights are the probe's" in run.output
    assert "fell to chance" in module_shell.run("report", "ruined", "output=page").output
    assert "fell to chance" in (module_shell.folder / "page/report.html").read_text()


def test_fine_tuning_starts_from_the_probes_labels_and_resumes_to_the_same_bits(probe, module_shell):
    job = [*FINETUNE, "sync=exact", "sync.shards=2"]
    whole = module_shell.train(*job, into="whole")
    cut = module_shell.train(*job, "trainer.max_steps=4", "backend.nproc=2", into="cut")
    assert module_shell.resume(cut, "trainer.max_steps=null").bits() == whole.bits()
    still = module_shell.train(*FINETUNE, "optimizer.lr=0", into="still")
    start, solved = still.weights()["5.weight"], probe.weights("best")["5.weight"]
    torch.testing.assert_close(start / start.norm(), solved / solved.norm())
    assert "all trainable" in whole.output and "lr 0.001, chosen by auto" in whole.output


def test_a_model_with_no_linear_head_is_refused_a_probe_but_fine_tuned(probe, module_shell):
    net = "def net(num_classes): return nn.Sequential(kit.SmallBackbone(num_classes), nn.Tanh())"
    module_shell.write({"odd.py": f"import kit\nfrom torch import nn\n{net}"})
    assert "adapt=probe cannot work" in module_shell.refuse("train", *PROBE, "model._target_=odd.net")
    run = module_shell.train(*FINETUNE, "model._target_=odd.net", into="odd")
    assert "No probe comes first" in run.output and run.result["best_epoch"] > 0


@needs_simulated_gpu
def test_it_runs_on_a_device(probe, module_shell):
    run = module_shell.train(
        *PROBE, *SIMULATED_CUDA, f"adapt.penalty={probe.result['probe_penalty']}", into="gpu"
    )
    assert run.result["test"]["loss"] == pytest.approx(probe.result["test"]["loss"], abs=1e-2)


@pytest.mark.parametrize("more, smoothing", [([], 0.1), (["task=multilabel"], None)])
def test_a_fine_tune_smooths_labels_if_its_loss_can(shell, more, smoothing):
    shown = shell.run("train", "experiment=finetune", *more, "--cfg", "job", "--resolve", "-p", "loss").output
    assert yaml.safe_load(shown).get("label_smoothing") == smoothing and "Warning" not in shown
