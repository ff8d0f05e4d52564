"""The built wheel, installed outside the checkout and run from an empty folder: `make test-wheel`.

Its environment borrows this one's dependencies, which saves installing torch again.
"""

import shutil
import site
import subprocess
import sys
import venv
import zipfile

import kit
import pytest
from harness import QUIET, REPOSITORY, TORCHRUN, Run, Shell, examples, on_loopback, runs_in

pytestmark = pytest.mark.wheel


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"  # A copy, so that an old build folder can add nothing.
    for name in ("ddp_suite", "conf", "experiments", "hydra_plugins"):
        shutil.copytree(REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    files = [file.relative_to(source).as_posix() for file in source.glob("*/**/*") if file.is_file()]
    venv.create(folder / "env")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, source], check=True, timeout=200)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "--python", folder / "env", "install", "--no-deps", wheel], check=True, timeout=100)
    shutil.rmtree(source)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "env/bin", wheel, files


@pytest.fixture
def user(tmp_path):
    shell = Shell(tmp_path)
    del shell.environment["PYTHONPATH"]
    yield shell
    shell.close()


def test_the_wheel_holds_every_module_config_and_recipe(installed, user):
    bin, wheel, files = installed
    expected = {name if name.startswith(("ddp_suite/", "hydra_")) else f"ddp_suite/{name}" for name in files}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected
    place = user.spawn(
        bin / "python", "-c", "import ddp_suite.jobs.config.search_path as s; print(s.CONF)"
    ).wait()
    assert place.output.startswith(str(bin.parent))


def test_every_command_works(installed, user):
    def run(*arguments):
        return user.spawn(installed[0] / "ddp-suite", *arguments).wait().output

    kit.write_photos(user.folder / "photos")
    job = ["experiment=debug", "dataset=folder", "dataset.root=photos"]
    assert "cpu_gloo: available" in run("doctor")
    assert "cached" in run("prepare", *job)
    halving = ["hydra/sweeper=halving", "hydra.sweeper.max_seeds=2", "seed=1,2"]
    assert "MLflow: mlflow ui" in run("train", "-m", *job, *halving, "hydra.sweep.dir=sweep")
    assert [job.result["status"] for job in runs_in(user.folder / "sweep")] == ["finished"] * 2
    run("evaluate", "checkpoint=sweep/0", "output=scores")
    run("predict", "checkpoint=sweep/0", "input=photos", "output=labels.csv")
    run("export", "checkpoint=sweep/0", "output=model.safetensors")
    run("bench", "loader", *job, *QUIET, "bench.seconds=0.1", "hydra.run.dir=bench")
    assert "Passed" in run("verify", *job)
    run("audit", *job, "output=audit")
    run("report", "sweep")
    run("upload", "sweep", "bench", "mlflow.tracking_uri=other.db")
    made = ["scores/per_class.csv", "labels.csv", "model.safetensors", "bench/bench.png", "sweep/report.html"]
    assert [
        name for name in (*made, "other.db", "audit/audit.html") if not (user.folder / name).exists()
    ] == []


def test_the_manuals_own_model_callback_and_recipe_work_on_two_ranks(installed, user):
    user.write(examples("docs/extending.md"))
    user.spawn(
        installed[0] / "ddp-suite", "train", "experiment=mine", "backend.nproc=2", "hydra.run.dir=run"
    ).wait()
    result = Run(user.folder / "run").result
    assert (result["world_size"], result["parameters"]) == (2, 785 * 256 + 257 * 10)
    accuracies = result["history"]["val_accuracy"]
    assert result["stopped_early"] and max(accuracies[:-1], default=0) < 0.95 <= accuracies[-1]


def test_the_manuals_script_trains_on_two_ranks(installed, user):
    user.write(examples("docs/python.md"))
    user.spawn(
        installed[0] / "python", *TORCHRUN[1:], "--nproc-per-node=2", *on_loopback(), "from_code.py"
    ).wait()
    result = Run(user.folder / "outputs/from_code").result
    assert result["world_size"] == 2 and result["test"]["accuracy"] > 0.8 and result["mlflow_run_id"]
    named = ["checkpoint=outputs/from_code", "model=small_cnn", "dataset=digits"]
    scored = user.spawn(installed[0] / "ddp-suite", "evaluate", *named).wait().output
    assert f"accuracy {result['test']['accuracy']:.2%}" in scored
