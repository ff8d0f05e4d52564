"""`ddp_suite.fit`, against the command line."""

import re
import sys
from dataclasses import asdict

import kit
import pytest
import safetensors.torch
import torch
from harness import PLAIN_NET, REPOSITORY, TINY, Run, assert_same_weights
from omegaconf import OmegaConf

import ddp_suite
from ddp_suite import backends, callbacks, data, training
from ddp_suite.data.settings import DatasetSettings, LoaderSettings
from ddp_suite.tracking.destination import Destination
from ddp_suite.training.settings import TrainerSettings

SCRIPT = """
import os
from functools import partial
import torch
import ddp_suite, kit
from ddp_suite import backends, data, training

def fit(folder, lr=0.01, seed=3, **more):
    model = kit.PlainNet()
    result = ddp_suite.fit(
        model, kit.patterns(test=45), folder,
        optimizer=partial(torch.optim.AdamW, lr=lr, weight_decay=0.05),
        scheduler=training.exponential(gamma=0.5), schedule={"warmup_epochs": 0.5},
        augment=data.CropFlip(padding=1), sync=training.ExactSync(shards=2),
        backend=backends.CpuGloo(precision="fp32"), seed=seed,
        trainer={"epochs": 2, "batch_size": 16}, mlflow={"enabled": False},
        dataset={"max_images": 40}, **more,
    )
    return model, result

def caught(call):
    try:
        call()
    except BaseException as error:
        return f"{type(error).__name__} {error}"

errors = [
    caught(lambda: fit("code", callbacks=[kit.Trouble("SIGUSR1", step=2)])),
    caught(lambda: fit("code")),
    caught(lambda: fit("code", lr=0.5, resume=True)),
    caught(lambda: fit("other", loader={"worker": 1})),
    caught(lambda: fit("diverged", lr=1e30)),
    caught(lambda: fit("other", seed=int(os.environ["RANK"]))),
    caught(lambda: fit("code", loss=training.CrossEntropy(label_smoothing=0.1), resume=True)),
]
model, result = fit("code", resume=True)
again, _ = fit("code", resume=True)
found = {"errors": errors, "result": result}
found |= {"weights": model.state_dict(), "again": again.state_dict(), "layer": type(model[0]).__name__}
torch.save(found, f"rank-{os.environ['RANK']}.pt")
"""
SAME_BY_COMMAND = [
    *TINY,
    *PLAIN_NET,
    *("optimizer=adamw", "optimizer.lr=0.01", "scheduler=exponential", "scheduler.gamma=0.5"),
    *("scheduler.warmup_epochs=0.5", "augment=crop_flip", "augment.padding=1", "sync=exact", "sync.shards=2"),
    *("seed=3", "backend.nproc=1", "dataset.max_images=40", "+dataset.test=45"),
]


@pytest.fixture(scope="module")
def ranks(module_shell):
    (module_shell.folder / "script.py").write_text(SCRIPT)
    module_shell.torchrun("script.py").wait()
    return [torch.load(module_shell.folder / f"rank-{rank}.pt") for rank in range(2)]


def test_an_interrupted_fit_on_two_ranks_ends_on_the_commands_bits(module_shell, ranks):
    command, code = module_shell.train(*SAME_BY_COMMAND), Run(module_shell.folder / "code")
    assert code.result["resumed_at_steps"] and code.bits() == command.bits()
    for rank in ranks:
        assert rank["result"] == code.result
        assert_same_weights(rank["weights"], command.weights("best"), tolerance=0)
        assert_same_weights(rank["again"], command.weights("best"), tolerance=0)
        assert rank["layer"] == "Conv2d"


def test_every_rank_gets_the_same_errors(ranks):
    stopped, taken, changed, misspelt, diverged, seeds, loss = ranks[0]["errors"]
    assert ranks[0]["errors"] == ranks[1]["errors"]
    assert stopped == "SystemExit 138"
    assert taken.startswith("UserError") and "already holds a run" in taken
    assert "optimizer.lr was 0.01 and would be 0.5" in changed
    assert "Did you mean workers?" in misspelt
    assert diverged.startswith("JobError") and "finite" in diverged
    assert "different settings: seed (0 and 1)" in seeds
    assert "loss.label_smoothing was 0.0 and would be 0.1" in loss


@pytest.mark.slow
def test_commands_take_such_a_run_once_its_model_is_named(module_shell, ranks):
    shell, result = module_shell, ranks[0]["result"]
    assert "#  optimizer.lr  runs" in shell.run("report", "code", "diverged").output
    assert "resume=True" in shell.refuse("train", "resume=code")
    assert "add dataset=NAME or" in shell.refuse("evaluate", "checkpoint=code", "model=small_cnn")
    export = ["export", "checkpoint=code", "output=m.safetensors"]
    assert "add model=NAME or" in shell.refuse(*export)
    assert "do not fit this model" in shell.refuse(*export, "model=small_cnn")
    shell.run(*export, "+model._target_=kit.PlainNet")
    assert_same_weights(safetensors.torch.load_file(shell.folder / "m.safetensors"), ranks[0]["weights"], 0)
    named = [
        "+model._target_=kit.PlainNet",
        "dataset=digits",
        "dataset._target_=kit.patterns",
        "+dataset.test=45",
    ]
    output = shell.run("evaluate", "checkpoint=code", *named).output
    assert f"loss {result['test']['loss']:.4f}, 40 images" in output  # As the script's max_images cut it.


SERIAL = """
import sys
import numpy as np, torch
from torchvision.transforms import v2
import ddp_suite, kit
from ddp_suite import callbacks, data

files = data.folder("photos")
source = data.Source(
    list(np.array(files.classes)), files.train,
    preprocessing=data.Preprocessing(np.int64(8), np.full(3, 0.5), np.full(3, 0.25)),
)
shared = [callbacks.EarlyStopping("train_loss", patience=2, min_delta=9), callbacks.WeightAveraging()]
for folder in ("first", "second"):
    ddp_suite.fit(
        kit.PlainNet(), source, folder, callbacks=shared,
        optimizer=lambda parameters: torch.optim.SGD([p for p in parameters if p.dim() > 1], lr=0.05),
        scheduler=lambda opt: torch.optim.lr_scheduler.StepLR(opt, 1, 0.5), schedule={"interval": "epoch"},
        trainer={"batch_size": 4}, mlflow={"enabled": False},
    )
assert "hydra" not in sys.modules

def fit(weight=1.0, degrees=5):
    ddp_suite.fit(
        kit.PlainNet(), source, "third", resume=True, scheduler=ddp_suite.training.cosine(),
        loss=torch.nn.CrossEntropyLoss(torch.tensor([1, 1, weight]), reduction="none"),
        augment=data.Augment(transforms=[v2.RandomRotation(degrees)]),
        trainer={"batch_size": 4, "epochs": 3}, mlflow={"enabled": False},
    )

for change in ({}, {}, {"weight": 2.0}, {"degrees": 9}):
    try:
        fit(**change)
    except ddp_suite.UserError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def serial(module_shell):
    kit.write_photos(module_shell.folder / "photos")
    return module_shell.spawn(sys.executable, "-c", SERIAL).wait().output


@pytest.mark.slow
def test_two_serial_fits_with_numpy_values_share_a_cache_and_nothing_else(module_shell, serial):
    first, second = Run(module_shell.folder / "first"), Run(module_shell.folder / "second")
    assert first.result["history"]["lr"] == [0.05, 0.025, 0.0125]
    assert first.bits() == second.bits()
    assert len(list(module_shell.folder.glob("cache/**/*.pixels"))) == 1  # Val is cut from train.


@pytest.mark.slow
def test_the_optimizers_function_picks_from_a_list_of_parameters(module_shell, serial):
    trained, start = Run(module_shell.folder / "first").weights(), kit.PlainNet().state_dict()
    changed = {name for name in start if not torch.allclose(start[name], trained[name])}
    assert changed == {"0.weight", "2.weight", "4.weight"}


@pytest.mark.slow
def test_a_cosine_warms_up_as_on_the_command_line(module_shell, serial):
    assert Run(module_shell.folder / "third").result["history"]["lr"][0] == pytest.approx(0.05 * 0.01)


@pytest.mark.slow
def test_other_class_weights_or_transforms_are_no_resume(serial):
    assert re.findall(r"does not fit: (\S+) was", serial) == ["loss.weight", "augment.transforms"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": kit.PlainNet}, "model must be a torch.nn.Module"),
        ({"optimizer": torch.optim.SGD(kit.PlainNet().parameters())}, "optimizer must make one"),
        ({"scheduler": training.cosine}, "scheduler must be a curve"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR}, "scheduler must be a curve"),
        ({"dataset": {"root": "photos"}}, "does not read dataset.root"),
        ({"backend": backends.CpuGloo(nproc=2)}, "run the script under torchrun"),
        ({"optimizer": lambda _: torch.optim.SGD(kit.PlainNet().parameters())}, "would never train"),
        ({"callbacks": [callbacks.Checkpoints(monitor="val_acc")]}, "Checkpoints.monitor='val_acc' is not"),
        ({"augment": data.CropFlip(-1)}, "CropFlip.padding=-1 is not"),
        ({"data": [(0, 0)]}, "must be a ddp_suite.data.Source"),
    ],
)
def test_misuse_is_named(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr(
        "ddp_suite.jobs.ranks.agreement.log_to_console", lambda _: None
    )  # It would outlive this.
    with pytest.raises(ddp_suite.UserError, match=cause):
        ddp_suite.fit(
            **{"model": kit.PlainNet(), "data": kit.patterns(), "folder": tmp_path / "run"} | arguments
        )
    assert not (tmp_path / "run").exists()


def test_defaults_are_the_configs(monkeypatch):
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    config = OmegaConf.load(REPOSITORY / "conf/config.yaml")
    config.mlflow.system_metrics = bool(config.mlflow.system_metrics)  # Null is off, with no variable set.
    config.mlflow.experiment = config.mlflow.experiment or "ddp-suite"
    kinds = {
        "trainer": TrainerSettings,
        "dataset": DatasetSettings,
        "loader": LoaderSettings,
        "mlflow": Destination,
    }
    for name, kind in kinds.items():
        assert asdict(kind()) == OmegaConf.to_container(config[name], resolve=True)


OWN_PARTS = """
import os
import ddp_suite, kit, torch
from ddp_suite import backends, callbacks, training
from sklearn.metrics import matthews_corrcoef

def dataset(count, seed):
    pixels, labels = kit.pattern_images(count, seed)
    return torch.utils.data.TensorDataset(kit.normalised(pixels), torch.tensor(labels))

loss = kit.TemperedLoss()
ddp_suite.fit(
    kit.WrappingNet("dict"), dataset(50, 1), f"on{os.environ.get('WORLD_SIZE', 1)}", loss=loss,
    metrics={"mcc": matthews_corrcoef}, groups=[{"match": "loss.*", "lr_scale": 2}],
    callbacks=[callbacks.Checkpoints(monitor="val_mcc")], sync=training.ExactSync(shards=2),
    backend=backends.CpuGloo(precision="fp32"), trainer={"epochs": 2, "batch_size": 16},
    mlflow={"enabled": False},
)
torch.save(loss.scale.data, f"scale-{os.environ.get('RANK')}.pt")
"""


@pytest.mark.slow
def test_a_dataset_a_metric_groups_and_a_loss_with_parameters(shell):
    shell.write({"own.py": OWN_PARTS})
    shell.start(module="own", env={"PYTHONPATH": str(shell.folder)}).wait()
    shell.torchrun(shell.folder / "own.py").wait()
    serial, parallel = Run(shell.folder / "on1"), Run(shell.folder / "on2")
    assert serial.bits() == parallel.bits() and serial.result["monitor"] == "val_mcc"
    history = serial.result["history"]
    assert history["lr_loss"] == pytest.approx([2 * rate for rate in history["lr"]])
    scales = {torch.load(file).item() for file in shell.folder.glob("scale-*.pt")}
    assert scales == {serial.checkpoint("best")["task"]["loss.scale"].item()} != {1}
