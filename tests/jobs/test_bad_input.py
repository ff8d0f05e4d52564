import sys
import tracemalloc

import kit
import pytest
from harness import QUIET, REPOSITORY, TINY

from ddp_suite import UserError, cli, data, models
from ddp_suite.runs.config import GROUPS

MISTAKES = {
    "model=resnet5O": "Did you mean resnet50?",
    "modle=resnet50": "Did you mean model?",
    "experiment=debgu": "Did you mean debug?",
    "trainer.epoch=3": "Did you mean trainer.epochs?",
    "epochs=3": "Did you mean trainer.epochs?",
    "+trainer.epoch=3": "Did you mean epochs?",
    "+optimizer.momentun=0.5": "Did you mean momentum?",
    "+backend.nprocs=2": "Did you mean nproc?",
    "optimizer=adamw optimizer.momentum=0.5": "no setting optimizer.momentum. Known: optimizer.decay",
    "scheduler=step scheduler.step_size=10": "Did you mean scheduler.step_epochs?",
    "model.num_classes=3": "It comes from the data",
    "gpus=2": "Did you mean backend.nproc?",
    "checkpoint=best.pt": "weights=FILE starts from a file",
    "experiment=experiments/debug.yaml": "experiment takes a name, not a path",
    "--config-name mine": "There is no conf/mine.yaml",
    "--config-dir nowhere": "laid out like conf/",
    "mlflow.tracking_uri=localhost:5000": "as in http://localhost:5000",
    "seed=abc": "seed='abc' is not valid",
    "trainer.epochs=-1": "trainer.epochs=-1 is not valid. Expected: greater than 0",
    "trainer.epochs=true": "Expected: a number",
    "trainer.batch_size=1": "greater than or equal to 2",
    "trainer.time_limit=soon": "like 90m",
    "optimizer.lr=fast": "optimizer.lr='fast' is not valid",
    "optimizer.lr=-1": "Invalid learning rate",
    "optimizer.lr=0.1,0.2": "Add --multirun",
    "backend.precision=fp8": "'auto', 'fp32', 'bf16' or 'fp16'",
    "backend.nproc=0": "backend.nproc=0 is not valid",
    "backend.init_method=tcp://nowhere": "host and a port",
    "backend.sync_batchnorm=true backend=cpu_gloo": "needs GPUs",
    "sync=exact sync.shards=2 backend=cpu_gloo backend.nproc=3": "at least the rank count",
    "backend.nproc=5000": "over the limit of 1,024 ranks",
    "backend.restarts=-1": "backend.restarts=-1 is not valid",
    "-m seed=range(0,100000000)": "100,000,000 jobs, which is over the limit of 100,000",
    "-m seed=range(400) optimizer.lr=range(0,1,0.001)": "400,000 jobs",
    "dataset.root=photos": "digits does not read it. For your own images, add dataset=folder",
    "dataset.root=elsewhere/data": "dataset.root has no effect",
    "+lr=0.1": "Did you mean optimizer.lr?",
    "scheduler=constant scheduler.warmup=constant": "no effect with scheduler.warmup_epochs=0",
    "mlflow.register_as=mine": "no effect with mlflow.enabled=False",
    "dataset=folder": "dataset.root needs a value",
    "dataset=imagenet dataset.root=nowhere": "nowhere is not a folder",
    "dataset=tiny_imagenet dataset.root=.": "has no train/",
    "dataset.val_fraction=1": "less than 1",
    "dataset.val_fraction=0 callbacks=early_stopping": "needs a val split",
    "loss=binary_cross_entropy": "needs task=multilabel",
    "task=multilabel": "has class numbers",
    "model=mnist_cnn dataset.image_size=8": "at least 16 px",
    "+model.num_classes=5": "it comes from the data",
    "model._target_=nowhere.Net": "Cannot load model._target_=nowhere.Net",
    "model=resnet18 model.stem=small model.pretrained=true": "only the standard stem",
    "callbacks.checkpoints.monitor=test_accuracy": "'val_accuracy'",
    "scheduler.monitor=val_loss": "Add scheduler=plateau",
    "scheduler=plateau scheduler.monitor=val_f1": "'val_macro_f1'",
    "dataset=torch": "dataset.train needs a value",
    "augment.transforms=[{_target_:torchvision.transforms.ToTensor}]": "ToTensor",
    "loss.class_weights=[1,2]": "2 weights for 10 classes",
    "weights=nowhere.pt": "There is no file",
    "resume=nowhere": "no such folder",
    "--batch-size 64": "trainer.batch_size=128",
    "-m model=resnet9,resnet5O": "Did you mean resnet50?",
    "-m trainer.epoch=1,2": "Did you mean trainer.epochs?",
}


BY_COMMAND = [
    *(mistake for mistake in MISTAKES if mistake.startswith(("-m", "resume", "backend.restarts"))),
    *("model=resnet5O", "trainer.epochs=-1", "dataset.root=photos", "task=multilabel"),
]
"""Those that the command itself refuses, and one of each stage before the ranks start."""


@pytest.mark.parametrize("mistake", [mistake for mistake in MISTAKES if mistake not in BY_COMMAND])
def test_is_refused_with_its_cause(refusal, tmp_path, mistake):
    message = refusal("mlflow.enabled=false", *mistake.split())
    assert MISTAKES[mistake] in message and len(message.splitlines()) <= 3
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mistake", BY_COMMAND)
def test_the_command_says_only_that_and_leaves_nothing(shell, mistake):
    output = shell.refuse("train", "mlflow.enabled=false", *mistake.split())
    assert MISTAKES[mistake] in output
    assert output.startswith("Error: ")
    assert len(output.splitlines()) <= 3
    assert not list(shell.folder.glob("[!.]*"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("trainer:\n  epoch: 3", "no setting trainer.epoch. Did you mean epochs?"),
        ("trainr:\n  epochs: 3", "no setting trainr. Did you mean trainer?"),
        ("dataset:\n  val_fracton: 0.2", "Did you mean val_fraction?"),
        ("mlflow:\n  experiement: x", "Did you mean experiment?"),
        ("callbacks:\n  checkpoint:\n    monitor: val_loss", "callbacks.checkpoint needs a `_target_`"),
        ("dataset:\n  root: photos", "add dataset=folder"),
        ("model: resnet18", "override /model: NAME"),
        ("trainer:\n  epochs: many", "trainer.epochs='many' is not valid"),
        ("trainer:\n\tepochs: 3", "Cannot read"),
        ("seed: ${nothing}", "nothing"),
    ],
)
def test_mistakes_in_a_yaml_file(shell, refusal, text, cause):
    (shell.folder / "experiments").mkdir()
    (shell.folder / "experiments/mine.yaml").write_text(text)
    assert cause in refusal(*QUIET, "experiment=mine")


@pytest.mark.slow
def test_a_key_may_serve_another_key_or_another_of_a_sweeps_jobs(shell):
    referred_to = ["dataset.root=7", "+dataset.salt=${oc.decode:${dataset.root}}"]
    runs = shell.sweep(*TINY, *referred_to, "scheduler.warmup_epochs=0,1", "scheduler.warmup=constant")
    assert [run.result["status"] for run in runs] == ["finished"] * 2


def test_folds_do_not_excuse_a_folder_that_is_not_read(shell):
    assert (
        "add dataset=folder"
        in shell.run("train", *QUIET, "experiment=cross_validate", "dataset.root=photos", status=2).output
    )


def test_a_seed_for_no_hold_out_is_refused(shell, refusal):
    kit.write_photos(shell.folder / "photos")
    typed = ["dataset=folder", "dataset.root=photos", "dataset.val_fraction=0", "dataset.split_seed=1"]
    assert "dataset.split_seed has no effect" in refusal(*QUIET, *typed)


def test_keys_for_a_hold_out_are_refused_beside_a_val_folder(shell, refusal):
    for seed, split in enumerate(("train", "val")):
        kit.write_photos(shell.folder / "photos" / split, seed=seed)
    for key in ("dataset.val_fraction", "dataset.split_seed"):
        message = refusal(*QUIET, "dataset=folder", "dataset.root=photos", f"{key}=0")
        assert f"{key} has no effect, since the data has a val split" in message


def test_a_missing_extra_is_named_with_its_packages(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(
        UserError, match=r"This needs timm\. Install the extra `timm`: pip install 'timm>=1\.0\.22'"
    ):
        models.timm("resnet18")


@pytest.mark.slow
def test_paths_work_as_typed(shell):
    run = shell.train(*TINY, "trainer.epochs=1", into="l'été [1], a=b (x) 007")
    assert shell.train(*TINY, f"weights={run.path}", into="1e3").result["status"] == "finished"


@pytest.mark.slow
def test_help_lists_groups_and_examples_without_torch(shell):
    output = shell.spawn(sys.executable, "-X", "importtime", REPOSITORY / "train.py", "--help").wait().output
    imported = {
        line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")
    }
    assert "hydra" in imported
    assert not {"torch", "mlflow"} & imported
    assert all(word in output for word in (*GROUPS, "resnet50", "debug", "backend=xpu_ccl model=resnet50"))


def test_windows_is_refused_in_words(shell):
    code = f"import runpy, shutil, sys; sys.platform = 'win32'; runpy.run_path('{REPOSITORY}/train.py')"
    assert (
        shell.spawn(sys.executable, "-c", code).wait(1).output.startswith("ddp-suite does not run on Windows")
    )


@pytest.mark.slow
def test_deep_folders_and_a_link_to_itself_give_no_traceback(shell):
    photos = kit.write_photos(shell.folder / "photos")
    job = ["prepare", "dataset=folder", "dataset.root=photos"]
    for link in (photos / "loop", photos / "red/loop", shell.folder / "loop"):
        link.symlink_to(link.name)
    assert "train: 16 images" in shell.run(*job).output
    for command in ("report loop", "upload loop", "train resume=loop", "evaluate checkpoint=loop"):
        assert "loop" in shell.refuse(*command.split())
    for key in ("dataset=folder dataset.root", "hydra.run.dir", "weights"):
        assert "loop" in shell.refuse("train", *QUIET, *f"{key}=loop".split())
    shell.spawn("mkdir", "-p", photos / "red" / ("d/" * 1100)).wait()
    try:
        assert "red has folders nested over 100 deep" in shell.refuse(*job)
        assert "holds no run folder" in shell.refuse("report", "photos")
    finally:
        shell.spawn("rm", "-r", photos / "red/d").wait()  # Too deep for pytest's own clean-up.


@pytest.mark.parametrize(
    ("text", "cause"),
    [("," * 20_000_000, "line of over 1,048,576"), (",,,\n" * 5_000_000, "needs a header")],
    ids=["one line", "many lines"],
)
def test_a_huge_table_of_commas_is_refused_in_little_memory(tmp_path, text, cause):
    (kit.write_photos(tmp_path) / "labels.csv").write_text(text)
    tracemalloc.start()
    with pytest.raises(UserError, match=cause):
        data.folder(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3.5 * len(text)


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_each_commands_help_fits_the_terminal_and_has_its_own_example(monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli._help(command)
    assert max(map(len, text.splitlines())) <= 80
    assert ("train.py" if command == "train" else f"ddp-suite {command}") in text.partition("For example:")[2]
