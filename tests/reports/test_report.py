import csv
import shutil
import statistics

import pytest
from harness import PLAIN_NET, TINY
from sklearn.metrics import f1_score

NAME = "<img src=x onerror=document.title='ran'> $a_$"


@pytest.fixture(scope="module")
def report(module_shell):
    job = [*TINY, *PLAIN_NET, f"mlflow.run_name={NAME}"]
    runs = module_shell.sweep(*job, "backend.nproc=1", "optimizer.lr=0.001,0.05,1e30", "seed=1,2", status=1)
    other = module_shell.train(*job, "backend.nproc=2", "optimizer.lr=0.001", "seed=1", into=NAME)
    output = module_shell.run("report", "sweep", other.path, "output=compared").output
    return module_shell.folder / "compared", runs, output, other


@pytest.mark.slow
@pytest.mark.floors
def test_seeds_are_grouped_and_ranked_and_differences_are_flagged(report):
    folder, runs, output, _ = report
    header, *rows = (line.split() for line in output.splitlines()[:5])
    assert header[:4] == ["#", "backend.nproc", "optimizer.lr", "runs"]
    scores = [100 * run.result["val"]["accuracy"] for run in runs[2:4]]
    assert scores[0] != scores[1]
    assert rows[0][:7] == [
        "1",
        "1",
        "0.05",
        "2",
        f"{statistics.mean(scores):.2f}",
        "±",
        f"{statistics.stdev(scores):.2f}",
    ]
    assert (rows[-1][2], rows[-1][-1]) == ("1e+30", "diverged")
    assert "differ in per-rank batch: 16 in" in output
    assert "differ in precision" not in output
    assert sorted(path.stem for path in folder.glob("*.png")) == [
        "by_epoch",
        "by_time",
        "differences",
        "parameters",
        "scaling",
        "speed_accuracy",
        "time",
    ]


@pytest.mark.slow
def test_the_page_in_a_browser(report, browser, tmp_path):
    alone = shutil.copy(report[0] / "report.html", tmp_path)
    page, requests = browser.new_page(viewport={"width": 900, "height": 700}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"file://{alone}")
    assert page.title() == "Comparison of 7 runs"
    assert "#1 (backend.nproc=1 optimizer.lr=0.05) leads" in page.locator("#answer").inner_text()
    assert page.locator("#ranking tbody tr").count() == 4
    assert page.locator("#ranking tbody tr").last.inner_text().endswith("diverged")
    assert page.evaluate("document.documentElement.scrollWidth") == 900
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [1100] * 7
    page.get_by_text("The runs and their folders").click()
    assert NAME in page.locator("#runs").inner_text()
    assert [url for url in requests if not url.startswith("data:")] == [f"file://{alone}"]

    def f1(runs):
        found = [[line for line in predictions(run) if line["split"] == "val"] for run in runs]
        return 100 * sum(
            f1_score([line["true"] for line in own], [line["label"] for line in own], average=None)
            / len(found)
            for own in found
        )

    shown = {cells[0]: cells[1:] for cells in map(str.split, page.locator("#by-class tr").all_inner_texts())}
    second = (
        report[1][:2] if "1\t0.001" in page.locator("#ranking tbody tr").nth(1).inner_text() else [report[3]]
    )
    for number, (first, other) in enumerate(zip(f1(report[1][2:4]), f1(second), strict=True)):
        assert shown[f"class{number}"][:2] == [f"{first:.1f}", f"{other - first:+.1f}"]


def predictions(run):
    with (run.path / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.parametrize("has_plots", [True, False])
def test_one_runs_page(shell, browser, has_plots):
    job = [override for override in TINY if not (has_plots and override == "~callbacks.plots")]
    run = shell.train(*job, "trainer.max_steps=1", f"mlflow.run_name={NAME}")
    shell.run("report", "run", "output=page")
    page = browser.new_page()
    page.goto(f"file://{shell.folder}/page/report.html")
    assert page.title() == NAME
    pictures = set(page.evaluate("[...document.images].filter(i => i.naturalWidth).map(i => i.alt)"))
    assert {"Curves by epoch", "Confusion on test", "Where the time went"} <= pictures
    assert ("Mistakes" in pictures) == has_plots
    wrong = [line for line in predictions(run) if line["split"] == "test" and line["true"] != line["label"]]
    worst = max(wrong, key=lambda line: float(line["loss"]))
    shown = page.locator("#mistakes tr").all_inner_texts()[1:]
    assert (len(shown), shown[0].split()[:3]) == (len(wrong), [worst[k] for k in ("image", "true", "label")])
    assert page.locator("#classes tr").count() == 4
    assert "trainer.max_steps\t1" in page.locator("#settings").inner_text()


@pytest.mark.slow
def test_a_folder_with_no_runs_is_refused(shell):
    assert "holds no run folder" in shell.refuse("report", ".")
