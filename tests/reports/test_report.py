import shutil
import statistics

import pytest
from harness import PLAIN_NET, TINY

NAME = "<img src=x onerror=document.title='ran'> $a_$"


@pytest.fixture(scope="module")
def report(module_shell):
    job = [*TINY, *PLAIN_NET, f"mlflow.run_name={NAME}"]
    runs = module_shell.sweep(*job, "backend.nproc=1", "optimizer.lr=0.001,0.05,1e30", "seed=1,2", status=1)
    other = module_shell.train(*job, "backend.nproc=2", "optimizer.lr=0.001", "seed=1", into=NAME)
    output = module_shell.run("report", "sweep", other.path, "output=compared").output
    return module_shell.folder / "compared", runs, output


def test_seeds_are_grouped_and_ranked_and_differences_are_flagged(report):
    folder, runs, output = report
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
        "scaling",
        "speed_accuracy",
        "time",
    ]


def test_the_page_in_a_browser(report, tmp_path):
    browsers = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    alone = shutil.copy(report[0] / "report.html", tmp_path)
    with browsers.sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{alone}")
        assert page.title() == "Comparison of 7 runs"
        assert page.locator("#ranking tbody tr").count() == 4
        assert page.locator("#ranking tbody tr").last.inner_text().endswith("diverged")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [1100] * 5
        page.get_by_text("The runs and their folders").click()
        assert NAME in page.locator("#runs").inner_text()
        assert [url for url in requests if not url.startswith("data:")] == [f"file://{alone}"]


def test_a_folder_with_no_runs_is_refused(shell):
    assert "holds no run folder" in shell.refuse("report", ".")
