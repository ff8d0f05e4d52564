"""A command replaces only what it wrote for the same purpose."""

import csv
import shutil

import kit
import pytest
from harness import TINY, Run, contents, runs_in, trouble

from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.sweep import SweepFolder

MINE = "path,label,confidence\nmy own,work,1\n"
SERIAL = "backend.nproc=1"


@pytest.fixture(scope="module")
def trained(module_shell):
    kit.write_photos(module_shell.folder / "photos/train", 4)
    kit.write_photos(module_shell.folder / "photos/test", 2, seed=1)
    job = ["dataset=folder", "dataset.root=photos", "trainer.epochs=1", "model.width=2", SERIAL]
    return module_shell.train("mlflow.enabled=false", *job)


@pytest.fixture
def run(shell, trained):
    shutil.copytree(trained.path.parent / "photos/test", shell.folder / "photos")
    return Run(shutil.copytree(trained.path, shell.folder / "run"))


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("predict checkpoint=run input=photos output=out/labels.csv", "labels.csv"),
        ("export checkpoint=run output=out/model.safetensors", "model.safetensors"),
        (f"evaluate checkpoint=run output=out {SERIAL}", "predictions.csv"),
        ("report run output=out/notes.html", "notes.html"),
    ],
)
def test_the_users_file_is_kept_until_they_say_otherwise_and_ours_is_replaced(shell, run, command, file):
    shell.write({f"out/{file}": MINE})
    before = contents(shell.folder / "out")
    refusal = shell.refuse(*command.split())
    assert file in refusal and "overwrite=true" in refusal
    assert contents(shell.folder / "out") == before
    shell.run(*command.split(), "overwrite=true")
    written = (shell.folder / "out" / file).stat()
    assert written.st_size > len(MINE)
    shell.run(*command.split())
    assert (shell.folder / "out" / file).stat().st_mtime_ns > written.st_mtime_ns


def test_predictions_that_were_corrected_by_hand_are_the_users(shell, run):
    predict = ["predict", "checkpoint=run", "input=photos", "output=labels.csv"]
    shell.run(*predict)
    table = shell.folder / "labels.csv"
    table.write_text(corrected := table.read_text().replace(",red,", ",pink,"))
    assert "changed since" in shell.refuse(*predict)
    assert table.read_text() == corrected


@pytest.mark.slow
def test_what_one_command_wrote_is_not_anothers_to_replace(shell, run):
    shell.run("predict", "checkpoint=run", "input=photos", "output=out/predictions.csv")
    assert "`evaluate` did not write it" in shell.refuse("evaluate", "checkpoint=run", "output=out")


@pytest.mark.parametrize(
    "command",
    [
        "evaluate checkpoint=run output=run split=train",
        "predict checkpoint=run input=photos output=run/predictions.csv",
        "export checkpoint=run output=run/model/weights.safetensors",
    ],
)
def test_a_runs_own_names_are_kept_for_it(shell, run, command):
    before = contents(run.path)
    assert "a part of the run" in shell.refuse(*command.split())
    assert contents(run.path) == before


@pytest.mark.slow
def test_a_report_does_not_show_an_evaluations_tables_as_the_runs(shell, run):
    shell.run("evaluate", "checkpoint=run", "output=run", "split=train", "overwrite=true", SERIAL)
    shell.run("report", "run")
    page = (run.path / "report.html").read_text()
    assert "Confusion on test" not in page and 'alt="Mistakes"' not in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "file"),
    [
        *(("train hydra.run.dir=out", name) for name in ("predictions.csv", "model/net.py")),
        ("train resume=auto hydra.run.dir=out", "metrics.jsonl"),
        *(
            ("train -m seed=1,2 hydra.sweep.dir=out", name)
            for name in ("summary.csv", "report.html", "time.png", "multirun.yaml")
        ),
        ("prepare hydra.run.dir=out", "samples.png"),
        ("verify hydra.run.dir=out", "verify.json"),
        ("bench loader hydra.run.dir=out", "bench.png"),
    ],
)
def test_a_folder_with_the_users_file_in_the_way_is_refused(shell, command, file):
    shell.write({f"out/{file}": MINE})
    before = contents(shell.folder / "out")
    refusal = shell.refuse(*command.split(), *TINY)
    assert file.partition("/")[0] in refusal and "Choose another hydra." in refusal
    assert contents(shell.folder / "out") == before


@pytest.mark.slow
def test_a_sweep_passes_over_a_numbered_folder_of_the_users_and_keeps_an_edited_summary(shell):
    shell.write({"sweep/0/predictions.csv": MINE})
    assert [run.path.name for run in shell.sweep(*TINY)] == ["0_1"]
    assert (shell.folder / "sweep/0/predictions.csv").read_text() == MINE
    with (shell.folder / "sweep/summary.csv").open("a") as file:
        file.write("my notes")
    assert "summary.csv" in shell.refuse("train", "-m", *TINY, "hydra.sweep.dir=sweep")


def test_a_second_sweep_on_a_folder_is_refused_before_it_writes(shell):
    sweep = ["train", "-m", *TINY, *trouble("pause", 1), "hydra.sweep.dir=sweep"]
    first = shell.start(*sweep, "optimizer.lr=0.01")
    first.wait_for((shell.folder / "troubled").exists)
    before = contents(shell.folder / "sweep")
    assert "Another process is running" in shell.refuse(*sweep, "optimizer.lr=0.5")
    assert contents(shell.folder / "sweep") == before
    (shell.folder / "go-on").touch()
    first.wait()
    (run,) = runs_in(shell.folder / "sweep")
    assert RunFolder(run.path).read_config()["optimizer"]["lr"] == 0.01
    assert [
        row["status"] for row in csv.DictReader((run.path.parent / "summary.csv").read_text().splitlines())
    ] == ["finished"]


def test_a_refused_job_leaves_another_jobs_folder_alone(tmp_path):
    """As when a batch system still runs the jobs of a sweep whose command has ended."""
    folder, sweep = RunFolder(tmp_path / "0"), SweepFolder(tmp_path)
    config = {"format_version": 2, "choices": {}, "mlflow": {}}
    theirs, ours = (Job(config | {"seed": seed}, folder, "", name="job") for seed in (1, 2))
    with folder.locked():
        assert not sweep.record_refusal(ours, Outcome("refused", "No."))
    assert sweep.record_refusal(theirs, Outcome("refused", "No."))
    assert not sweep.record_refusal(ours, Outcome("refused", "No."))
    assert folder.read_config() == theirs.config


@pytest.mark.slow
def test_a_callback_cannot_save_over_what_the_run_resumes_from(shell):
    shell.write(
        {
            "mine.py": "from ddp_suite.callbacks import Callback\nclass Saves(Callback):\n"
            "    def on_training_end(self, trainer): trainer.save_weights('last')"
        }
    )
    run = shell.train(*TINY, "+callbacks.saves._target_=mine.Saves", status=2)
    assert "training" in run.checkpoint()
