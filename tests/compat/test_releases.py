"""Each released commit, taken from git history and run beside today's code: `make test-compat`.

Both sides use the release's own test kit and manual, which stand for a user's code of that time.
"""

import csv
import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kit
import mlflow
import pytest
import yaml
from bs4 import BeautifulSoup
from harness import QUIET, REPOSITORY, TINY, Run, Shell, examples, runs_in, trouble
from safetensors import safe_open

from ddp_suite.runs.config import flatten

pytestmark = [pytest.mark.compat, pytest.mark.timeout(900)]
RELEASES = ["c539c6f", "9d53cb8"]
SCORED_LOSS = r"(val|test)[._]loss$|^loss$"


class Version:
    """One version of the package, with a working folder."""

    def __init__(self, code, release, folder):
        self.code, self.release, self.shell, self.folder = code, release, Shell(folder), folder
        self.shell.environment["PYTHONPATH"] = f"{code}:{release / 'tests'}:{folder}"

    def python(self, *commands, statuses=None):
        (listing := self.folder / ".commands.json").write_text(json.dumps(commands))
        driver = Path(__file__).with_name("run_all.py")
        output = self.shell.spawn(sys.executable, driver, listing).wait(seconds=800).output
        assert json.loads(output.splitlines()[-1]) == (statuses or [0] * len(commands)), output
        return output

    def run(self, *commands, statuses=None):
        return self.python(*(["-m", "ddp_suite", *command] for command in commands), statuses=statuses)


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in RELEASES]
)
def release(request, tmp_path_factory):
    return checked_out(request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def latest(tmp_path_factory):
    """For how programs behave. Each release has passed these tests against the one before it."""
    return checked_out(RELEASES[-1], tmp_path_factory)


def checked_out(commit, tmp_path_factory):
    folder = tmp_path_factory.mktemp(commit)
    archive = subprocess.run(
        ["git", "archive", commit], cwd=REPOSITORY, capture_output=True, timeout=60, check=False
    )
    assert not archive.returncode, f"This needs the whole git history: {archive.stderr}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True, timeout=60)
    return folder


def versions(release, folder):
    """The release and today's code, in one working folder."""
    return Version(release, release, folder), Version(REPOSITORY, release, folder)


def test_each_side_runs_its_own_code(release, tmp_path):
    (tmp_path / "where.py").write_text("import ddp_suite; print(ddp_suite.__file__)")
    for version in versions(release, tmp_path):
        assert str(version.code / "ddp_suite") in version.python(["where.py"])


def assert_keeps(new, old):
    """Every key of the release has its value still. New keys may stand beside them.

    Losses in evaluation may round otherwise, since BatchNorm is folded.
    """
    old, new = flatten(old), flatten(new)
    rounded = {
        key: pytest.approx(value, rel=1e-5) for key, value in old.items() if re.search(SCORED_LOSS, key)
    }
    assert {key: new.get(key, "is gone") for key in old} == old | rounded


def assert_same_run(new, old):
    for name in ("last", "best"):
        assert new.weights(name).keys() == old.weights(name).keys()
        assert all(new.weights(name)[key].equal(value) for key, value in old.weights(name).items())
    figures = ("train", "val", "test", "history", "best_epoch", "steps", "preprocessing", "data_fingerprint")
    assert_keeps(new.result, {key: old.result[key] for key in figures})
    assert set(old.result) <= set(new.result) and set(old.checkpoint()) <= set(new.checkpoint())
    for ours, theirs in zip(new.records(), old.records(), strict=True):
        timeless = {k: v for k, v in theirs["metrics"].items() if not re.search("per_second|memory", k)}
        assert_keeps(ours, {"kind": theirs["kind"], "step": theirs["step"], "metrics": timeless})


TORCH_SCHEDULER = "scheduler=constant scheduler._target_=torch.optim.lr_scheduler."
TRAININGS = [
    "augment=crop_flip",
    # Shared memory adds three numbers in another order than gloo does.
    "backend.nproc=3 backend.cpu_tuning=false sync.bucket_mb=0.01 augment=resized_crop +dataset.classes=7",
    "backend.nproc=2 sync=allreduce trainer.micro_batch_size=3 scheduler=one_cycle augment=randaugment",
    # In 16 bits, folding rounds further.
    "backend.nproc=2 sync=exact augment=mixup augment.cutmix=1 backend.precision=bf16 "
    "backend.cpu_tuning=false",
    "backend.nproc=2 backend.precision=fp16 loss.class_weights=balanced trainer.clip_grad_norm=1 "
    "backend.cpu_tuning=false",
    "optimizer=adamw optimizer.decay_norms_and_biases=false callbacks=ema scheduler=step",
    "model=resnet18 backend.nproc=2 augment._target_=kit.Spy ~callbacks.checkpoints.not_before_epoch",
    f"{TORCH_SCHEDULER}ReduceLROnPlateau +scheduler.patience=0 +dataset.mislabel_val=true trainer.epochs=5",
    f"{TORCH_SCHEDULER}CyclicLR +scheduler.base_lr=0.01 +scheduler.max_lr=0.1 scheduler.warmup_epochs=0.5",
]


def test_training_gives_the_releases_bits(latest, tmp_path):
    for side, version in zip(("old", "new"), versions(latest, tmp_path), strict=True):
        jobs = [
            ["train", *TINY, *job.split(), f"hydra.run.dir={side}/{n}"] for n, job in enumerate(TRAININGS)
        ]
        version.run(*jobs)
    for new, old in zip(runs_in(tmp_path / "new"), runs_in(tmp_path / "old"), strict=True):
        assert_same_run(new, old)


def test_a_run_in_bf16_goes_on_as_the_release_would_but_for_rounding(latest, tmp_path):
    """The tests of bits are in fp32, since in bf16 `backend.cpu_tuning` rounds otherwise than it did."""
    old, new = versions(latest, tmp_path)
    job = ["train", *TINY, "backend.precision=bf16"]
    old.run([*job, "hydra.run.dir=whole"], [*job, "trainer.max_steps=2", "hydra.run.dir=run"])
    new.run(["train", "resume=run", "trainer.max_steps=null"])
    resumed, whole = (Run(tmp_path / name).result["history"] for name in ("run", "whole"))
    for key in ("train_loss", "val_loss"):
        assert resumed[key] == pytest.approx(whole[key], rel=1e-2)


COMMAND_LINES = [
    "",
    "backend=xpu_ccl model=resnet50 dataset=cifar10",
    "dataset=imagenet dataset.root=~/a=b[1] augment=mixup loader.cache_dir=scratch weights=1e3",
    "experiment=finetune optimizer=sgd dataset.root=photos",
    "experiment=finetune model=resnet18 optimizer=adam optimizer.weight_decay=0.1 dataset.root=photos",
    "experiment=cifar10_resnet50 scheduler=step dataset=digits augment=none model=resnet9",
    "experiment=cifar10_resnet50 trainer.batch_size=64",
    "experiment=extended optimizer=adamw",
    "callbacks=[ema,early_stopping] callbacks.ema.decay=0.9 ~callbacks.plots",
    "mlflow.tags.team=vision mlflow.run_name=007 mlflow.tracking_uri=store",
    "model=resnet18,resnet50 model.stem=small seed=range(1,3)",
    "scheduler=constant scheduler._target_=torch.optim.lr_scheduler.MultiStepLR +scheduler.milestones=[1,2]",
    "optimizer=mine optimizer.lr=${trainer.epochs}",
    "--config-dir more optimizer=adam experiment=added",
]
USERS_CONFIGS = {
    "experiments/extended.yaml": "defaults: [mnist_allreduce, _self_]\nseed: 1",
    "conf/optimizer/mine.yaml": "_target_: torch.optim.RMSprop\nlr: 0.5",
    "conf/config.yaml": "unrelated: true",
    "more/optimizer/adam.yaml": "_target_: torch.optim.NAdam",
    "more/experiment/added.yaml": "trainer:\n  epochs: 7",
}


def test_recipes_and_command_lines_resolve_to_the_same_values(latest, tmp_path):
    """A sweep's job records its config even when it is refused, as it is for this time-out."""
    lines = [f"experiment={file.stem}" for file in latest.glob("experiments/*.yaml")] + COMMAND_LINES
    lines = [f"{line} hydra.sweeper.n_trials=2" if "search_lr" in line else line for line in lines]
    configs = []
    for side, version in zip(("old", "new"), versions(latest, tmp_path), strict=True):
        version.shell.write(USERS_CONFIGS)
        refused = ["train", "-m", "mlflow.enabled=false", "backend.timeout=0"]
        jobs = [[*refused, *line.split(), f"hydra.sweep.dir={side}/{n}"] for n, line in enumerate(lines)]
        version.run(*jobs, statuses=[2] * len(jobs))
        files = (tmp_path / side).glob("*/*/config.yaml")
        configs.append({file.parts[-3:-1]: yaml.safe_load(file.read_text()) for file in files})
    old, new = configs
    assert new.keys() == old.keys() and len({line for line, _ in old}) == len(lines)
    for job, config in old.items():
        if config["choices"]["experiment"] == "cifar10_fast":  # It was tuned again.
            continue
        if config["choices"]["experiment"] == "compare_backends":  # It let BatchNorm's batch differ too.
            del config["sync"], config["choices"]["sync"]
        if config["choices"]["experiment"] == "finetune":  # Its rate took a ViT to chance.
            config["optimizer"] |= {"lr": "auto"} if config["choices"]["optimizer"] == "adamw" else {}
            config["loss"]["label_smoothing"] = 0.1
            config["augment"]["scale"] = [0.35, 1.0]
            if config["choices"]["model"] == "timm":
                del config["choices"]["model"], config["model"]["_target_"]
        assert_keeps(new[job], config)


def test_the_manuals_examples_give_the_same_results(latest, tmp_path):
    files = {name: text for page in sorted(latest.glob("docs/*.md")) for name, text in examples(page).items()}
    in_fp32 = 'resume=True, backend=ddp_suite.backends.CpuGloo(precision="fp32"),'
    files["from_code.py"] = files["from_code.py"].replace("resume=True,", in_fp32)
    for side, version in zip(("old", "new"), versions(latest, tmp_path), strict=True):
        version.shell.write(files)
        job = ["train", *QUIET, "experiment=mine", "backend.nproc=2", "hydra.run.dir=outputs/mine"]
        version.python(["-m", "ddp_suite", *job, "backend.precision=fp32"], ["from_code.py"])
        (tmp_path / "outputs").rename(tmp_path / side)
    for name in ("mine", "from_code"):
        assert_same_run(Run(tmp_path / "new" / name), Run(tmp_path / "old" / name))


SIGNATURES = """
import importlib, inspect, json, re, sys
found = {}
for module, names in re.findall(r"(?m)^\\| `(ddp_suite[\\w.]*)` \\| (.*) \\|$", open(sys.argv[1]).read()):
    for name in re.findall(r"\\w+", names):
        value = getattr(importlib.import_module(module), name)
        is_ours_to_call = name in ("Trainer", "Draws", "MLflow") or name.endswith("Error")
        signature = inspect.Signature() if is_ours_to_call else inspect.signature(value, follow_wrapped=False)
        parameters = signature.parameters.values()
        found[f"{module}.{name}"] = [(p.name, p.kind.name, p.default is p.empty) for p in parameters]
json.dump(found, open("signatures.json", "w"))
"""


def test_public_names_take_the_same_arguments(release, tmp_path):
    (tmp_path / "signatures.py").write_text(SIGNATURES)
    versions(release, tmp_path)[0].python(["signatures.py", str(release / "docs/python.md")])
    signatures = json.loads((tmp_path / "signatures.json").read_text())
    assert len(signatures) > 40
    for path, parameters in signatures.items():
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        if parameters:
            now = inspect.signature(value).parameters
            positional = [name for name, kind, _ in parameters if kind == "POSITIONAL_OR_KEYWORD"]
            assert list(now)[: len(positional)] == positional, path
            assert {name for name, _, _ in parameters} <= set(now), path
            required = {name for name, p in now.items() if p.default is p.empty and p.kind != p.VAR_KEYWORD}
            assert required <= {name for name, _, is_required in parameters if is_required}, path


PHOTOS = [
    *("dataset=folder", "dataset.root=photos", "optimizer=adamw", "callbacks=ema", "~callbacks.plots"),
    *("trainer.epochs=3", "trainer.batch_size=4", "trainer.log_every_steps=3", "backend.nproc=2"),
    *("mlflow.wait_seconds=120", "backend.precision=fp32"),
]
SWEEP = ["train", "-m", *TINY, "trainer.epochs=1,2,3", "trainer.log_every_steps=1", *trouble("SIGTERM", 6)]
FIT = """
import sys
from functools import partial
import torch, ddp_suite, kit
from ddp_suite import callbacks, data, training

torch.manual_seed(0)
ddp_suite.fit(
    kit.PlainNet(), kit.patterns(), sys.argv[1], resume=True, mlflow={"enabled": False},
    optimizer=partial(torch.optim.AdamW, lr=0.01), scheduler=training.cosine(1e-4),
    loss=torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 1.0])), augment=data.CropFlip(1),
    callbacks=[callbacks.WeightAveraging(), kit.Trouble("SIGTERM", 6)],
    trainer={"epochs": 3, "batch_size": 16, "log_every_steps": 2},
)
"""


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    """Today's code, in a folder where the release left jobs that were stopped, and their unbroken twins."""
    old, new = versions(release, tmp_path_factory.mktemp("stored"))
    kit.write_photos(old.folder / "photos/train", 6)
    kit.write_photos(old.folder / "photos/test", 3, seed=1)
    old.shell.write({"fit.py": FIT})
    for stopped in (
        ["-m", "ddp_suite", "train", *PHOTOS, *trouble("SIGTERM", 6), "hydra.run.dir=run"],
        ["-m", "ddp_suite", *SWEEP, "hydra.sweep.dir=sweep"],
        ["fit.py", "fitted"],
    ):
        (old.folder / "troubled").unlink(missing_ok=True)
        old.python(stopped, statuses=[143])
    old.python(
        ["-m", "ddp_suite", "train", *PHOTOS, "hydra.run.dir=unbroken/run"],
        ["-m", "ddp_suite", *SWEEP, "hydra.sweep.dir=unbroken/sweep"],
        ["fit.py", "unbroken/fitted"],
    )
    return old, new


def test_a_run_stopped_mid_epoch_resumes_with_its_mlflow_run(stored):
    _, new = stored
    run, unbroken = Run(new.folder / "run"), Run(new.folder / "unbroken/run")
    before = run.result
    assert before["steps"] % before["steps_per_epoch"]
    new.run(["train", "resume=run"])
    assert_same_run(run, unbroken)
    client = mlflow.MlflowClient(f"sqlite:///{new.folder}/mlflow.db")
    ours, theirs = (client.get_run(result["mlflow_run_id"]) for result in (before, unbroken.result))
    assert ours.info.status == "FINISHED" and set(theirs.data.metrics) <= set(ours.data.metrics)
    points = client.get_metric_history(ours.info.run_id, "val_loss")
    assert [point.value for point in points] == pytest.approx(
        unbroken.result["history"]["val_loss"], rel=1e-5
    )


def test_a_sweep_continues(stored):
    _, new = stored
    new.run([*SWEEP, "hydra.sweep.dir=sweep"])
    runs = runs_in(new.folder / "sweep")
    assert [run.result["resumed_at_steps"] for run in runs] == [[], [6], []]
    for run, unbroken in zip(runs, runs_in(new.folder / "unbroken/sweep"), strict=True):
        assert_same_run(run, unbroken)
    ours, theirs = (rows(new.folder / place / "summary.csv") for place in ("sweep", "unbroken/sweep"))
    assert ours[0][: len(theirs[0])] == theirs[0]
    for own, other in zip(ours[1:], theirs[1:], strict=True):  # Folding rounds the losses otherwise.
        assert list(map(float, own[:6])) == pytest.approx(list(map(float, other[:6])))


def test_a_fit_continues(stored):
    _, new = stored
    new.python(["fit.py", "fitted"])
    assert Run(new.folder / "fitted").result["resumed_at_steps"] == [6]
    assert_same_run(Run(new.folder / "fitted"), Run(new.folder / "unbroken/fitted"))


def test_a_run_whose_label_looks_like_several_is_resumed_and_scored(release, tmp_path):
    old, new = versions(release, tmp_path)
    kit.write_photos(tmp_path / "photos", 4)
    files = sorted((tmp_path / "photos").rglob("*.png"))
    table = [f"{file.parent.name}/{file.name},{'a|b' if 'red' in file.name else 'c'}" for file in files]
    old.shell.write({"photos/labels.csv": "\n".join(["file,label", *table])})
    job = ["train", *QUIET, "dataset=folder", "dataset.root=photos", "backend.nproc=1", "hydra.run.dir=run"]
    job += ["dataset.classes=['a|b',c]"] * (release.name[:7] != RELEASES[0])
    old.run([*job, "trainer.max_steps=1"])
    new.run(
        ["evaluate", "checkpoint=run"],
        [*job, "resume=auto", "trainer.max_steps=2"],
        ["train", "resume=run", "trainer.max_steps=3"],
    )
    result = Run(tmp_path / "run").result
    assert (result["classes"], result["resumed_at_steps"]) == (["a|b", "c"], [1, 2])


def test_a_run_with_copies_and_patients_resumes_on_the_hold_out_that_it_had(release, tmp_path):
    old, new = versions(release, tmp_path)
    for file in sorted(kit.write_photos(tmp_path / "flat", 8, size=(30, 16)).rglob("*.png")):
        folder = tmp_path / "scans" / file.parent.name / f"patient{int(file.stem[-1]) // 2}"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
        shutil.copy(file, folder / f"copy of {file.name}")
    job = ["train", *QUIET, "dataset=folder", "dataset.root=scans", "backend.nproc=1", "trainer.batch_size=8"]
    old.run(
        [*job, "trainer.max_steps=1", "hydra.run.dir=run"],
        [*job, "trainer.max_steps=3", "hydra.run.dir=whole"],
    )
    new.run(
        ["evaluate", "checkpoint=run"],
        [*job, "resume=auto", "trainer.max_steps=2", "hydra.run.dir=run"],
        ["train", "resume=run", "trainer.max_steps=3"],
        [*job, "trainer.max_steps=1", "hydra.run.dir=new"],
    )
    resumed, whole, fresh = (Run(tmp_path / name).result for name in ("run", "whole", "new"))
    assert resumed["data_fingerprint"] == whole["data_fingerprint"] != fresh["data_fingerprint"]
    assert resumed["preprocessing"] == whole["preprocessing"] != fresh["preprocessing"]


def test_a_release_refuses_what_it_could_misread(release, tmp_path):
    old, new = versions(release, tmp_path)
    new.run(["train", *TINY, "hydra.run.dir=run"])
    output = old.run(
        ["export", "checkpoint=run", "output=model.safetensors"], ["report", "run"], statuses=[2, 2]
    )
    assert output.count("newer than this ddp-suite reads") == 2


def test_what_a_release_reported_and_evaluated_is_ours_to_replace(stored):
    commands = [["evaluate", "checkpoint=unbroken/run", "output=again"], ["report", "unbroken/sweep"]]
    written = []
    for version in stored:
        version.run(*commands)
        written.append(json.loads((version.folder / "again/evaluation.json").read_text())["format_version"])
    assert written == [1, 2]


def rows(file):
    with file.open(newline="") as text:
        return list(csv.reader(text))


def test_evaluate_predict_export_and_report_give_the_same_answers(stored):
    named = ["+model._target_=kit.PlainNet", "dataset=digits", "dataset._target_=kit.patterns"]
    for side, version in zip(("old", "new"), stored, strict=True):
        version.run(
            ["evaluate", "checkpoint=unbroken/run", f"output={side}/run"],
            ["evaluate", "checkpoint=unbroken/fitted", *named, "split=val", f"output={side}/fitted"],
            ["predict", "checkpoint=unbroken/run", "input=photos", f"output={side}/labels.csv"],
            ["export", "checkpoint=unbroken/run", f"output={side}/model.safetensors"],
            ["report", "unbroken/sweep", f"output={side}/report"],
        )
    old, new = (stored[0].folder / side for side in ("old", "new"))
    for name in ("run/evaluation.json", "fitted/evaluation.json"):
        assert_keeps(
            json.loads((new / name).read_text()), json.loads((old / name).read_text()) | {"format_version": 2}
        )
    for name in ("run/per_class.csv", "run/confusion.csv", "labels.csv"):
        assert rows(new / name) == rows(old / name)
    before, now = (safe_open(side / "model.safetensors", "pt") for side in (old, new))
    assert before.metadata().items() <= now.metadata().items() and before.keys() == now.keys()
    assert all(before.get_tensor(key).equal(now.get_tensor(key)) for key in list(before.keys()))
    theirs, ours = (ranking(side / "report/report.html") for side in (old, new))
    for before, now in zip(theirs, ours, strict=True):
        for header in ("verdict", "difference (95% interval)"):  # They now allow for one seed's noise.
            before.pop(header, None)
        assert all(cell in (now[header], now[header].partition(" ±")[0]) for header, cell in before.items())


def ranking(page):
    header, *lines = BeautifulSoup(page.read_text(), "html.parser").select("#ranking tr")
    names = [cell.text for cell in header("th")]
    return [dict(zip(names, (cell.text for cell in line("td")), strict=True)) for line in lines]


def test_upload_sends_the_same_names_and_values(stored):
    sent = []
    for side, version in zip(("old", "new"), stored, strict=True):
        copy = Run(shutil.copytree(version.folder / "unbroken/run", version.folder / f"copy_{side}"))
        version.run(["upload", str(copy.path), f"mlflow.experiment={side}"])
        client = mlflow.MlflowClient(f"sqlite:///{version.folder}/mlflow.db")
        data = client.get_run(copy.result["mlflow_run_id"]).data
        sent.append({"metrics": data.metrics, "params": data.params, "tags": data.tags | {"folder": ""}})
    assert not sent[0]["tags"].pop("error", "")  # A run that has none no longer has the tag.
    assert_keeps(sent[1], sent[0])


def test_a_run_of_the_users_own_reader_under_dataset_folder_resumes(release, tmp_path):
    old, new = versions(release, tmp_path)
    kit.write_photos(tmp_path / "photos", 4)
    old.shell.write(
        {"mine.py": "from ddp_suite import data\ndef read(root, labels): return data.folder(root)"}
    )
    reader = ["dataset=folder", "dataset._target_=mine.read", "dataset.root=photos"]
    old.run(["train", *QUIET, *reader, "backend.nproc=1", "trainer.max_steps=1", "hydra.run.dir=run"])
    new.run(["train", "resume=run", "trainer.max_steps=2"])
    assert Run(tmp_path / "run").result["resumed_at_steps"] == [1]
