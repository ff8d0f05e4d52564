"""`ddp-suite bench`. Nothing here asserts a time: only that each figure follows from what was measured."""

import json
import statistics

import kit
import pytest
import torch
from harness import BIN, TINY, TRAIN, free_port
from mlflow import MlflowClient
from PIL import Image

from ddp_suite import data
from ddp_suite.bench.loader import OURS, THEIRS, judge
from ddp_suite.bench.reference import Reference
from ddp_suite.bench.scaling import rank_counts
from ddp_suite.data.loader import Loader
from ddp_suite.data.order import MicroBatch

QUICK = ["bench.seconds=0.05", "hydra.run.dir=out"]


def read(shell):
    assert Image.open(shell.folder / "out/bench.png").width >= 600
    return json.loads((shell.folder / "out/bench.json").read_text())


@pytest.mark.slow
def test_loader_times_every_batch_of_every_rank_beside_dataloader_and_tells_mlflow(shell):
    kit.write_photos(shell.folder / "photos", per_class=10)
    job = ["dataset=folder", "dataset.root=photos", "dataset.val_fraction=0", "trainer.batch_size=8"]
    done = shell.run("bench", "loader", *job, *QUICK, "backend.nproc=2", "bench.workers=[0,1]")
    record = read(shell)
    rows = record["tables"]["loader"]
    assert [(row["loader"], row["workers"]) for row in rows] == [
        (OURS, 0),
        (THEIRS, 0),
        (OURS, 1),
        (THEIRS, 1),
    ]
    for row in rows:
        waits = torch.tensor(row["batch_seconds"], dtype=torch.double)  # Ranks, epochs, batches.
        assert waits.shape == (2, 3 + row["workers"], 4)
        images = 30 * (waits.shape[1] - 1)
        assert row["images_per_second"] == pytest.approx(images / waits[:, 1:].sum(dim=(1, 2)).max().item())
        assert row["first_epoch_seconds"] == pytest.approx(waits[:, 0].sum(dim=1).max().item())
        assert row["median_ms"] == pytest.approx(1000 * statistics.median(waits[:, 1:].flatten().tolist()))
        assert f"{row['images_per_second']:,.0f}" in done.output
    assert "is the bottleneck" in record["verdict"] and record["verdict"] in done.output

    shell.run("upload", "out")
    client = MlflowClient(f"sqlite:///{shell.folder}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("ddp-suite").experiment_id])
    assert run.info.status == "FINISHED" and run.data.params["dataset"] == "folder"
    assert run.data.metrics["ddp-suite_ 0 workers images_per_second"] == rows[0]["images_per_second"]
    assert {"bench.json", "bench.png"} <= {file.path for file in client.list_artifacts(run.info.run_id)}
    assert "already holds" in shell.refuse("bench", "loader", *job, *QUICK)


@pytest.mark.slow
def test_sync_times_each_size_and_each_strategy(shell):
    shell.run("bench", "sync", *TINY, *QUICK, "backend.nproc=3", "bench.max_mb=0.1", "model.width=2")
    tables = read(shell)["tables"]
    gradient = 4 * (3 * 2 * 9 + 2 * 4 * 9 + 4 * 8 * 9 + 2 * (2 + 4 + 8) + 32 * 3 + 3)
    assert [row["bytes"] for row in tables["all_reduce"]] == [1024, gradient, 4096, 16384, 65536]
    for row in tables["all_reduce"]:
        assert row["bus_gb_per_second"] == pytest.approx(row["bytes"] / row["median_ms"] / 1e6 * 4 / 3)
    assert [row["name"].split()[0] for row in tables["steps"]] == [
        *("no", "sync=ddp", "sync=ddp", "sync=allreduce", "sync=allreduce", "sync=exact")
    ]
    assert [row["sync_ms"] > 0 for row in tables["steps"]] == [False] + [True] * 5


@pytest.mark.slow
@pytest.mark.parametrize("how", ["own ranks", "mpiexec"])
def test_scaling_keeps_each_ranks_batch_while_the_others_wait(shell, how):
    if how == "mpiexec":
        command = [BIN / "mpiexec", "-n", 2, TRAIN[0], "-m", "ddp_suite", "bench", "scaling"]
        rendezvous = f"backend.init_method=tcp://127.0.0.1:{free_port()}"
        shell.spawn(*command, *TINY, *QUICK, "backend=cpu_mpi", rendezvous).wait()
    else:
        shell.run("bench", "scaling", *TINY, *QUICK, "backend.nproc=4")
    rows = read(shell)["tables"]["scaling"]
    expected = [(1, 8), (2, 16)] if how == "mpiexec" else [(1, 4), (2, 8), (4, 16)]
    assert [(row["ranks"], row["batch_size"]) for row in rows] == expected
    for row in rows:
        assert row["efficiency"] == pytest.approx(rows[0]["step_ms"] / row["step_ms"])
        assert (row["sync_ms"] > 0) == (row["ranks"] > 1)


def test_rank_counts_include_one_whole_host():
    assert rank_counts(24, 12) == [1, 2, 4, 8, 12, 24]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Say which benchmark"),
        (["loadr"], "Did you mean loader?"),
        (["sync", "backend.nproc=1"], "needs at least 2 ranks"),
        (["loader", "bench.epoch=3"], "Did you mean bench.epochs?"),
        (["loader", "bench.epochs=1"], "greater than or equal to 2"),
    ],
)
def test_bad_input_is_named(shell, arguments, cause):
    assert cause in shell.refuse("bench", *arguments)
    assert not (shell.folder / "outputs").exists()


@pytest.mark.parametrize(
    ("speeds", "workers", "streams", "expected"),
    [
        ({0: 5000, 2: 4000}, 0, False, "The model is the bottleneck, so"),
        ({0: 50, 2: 120}, 2, True, "The model is the bottleneck, so"),
        (
            {0: 300, 2: 250},
            0,
            False,
            "model is the bottleneck. Training would wait for data 25% of the time.",
        ),
        ({0: 20, 2: 40, 4: 80}, 2, False, "60% of the time. To wait less, set loader.workers=4."),
        ({0: 20, 2: 40}, 2, True, "The loader is the bottleneck. Training would wait for data 60%"),
        ({0: 20, 2: 40}, 2, True, "To wait less, set loader.cache=true"),
        ({0: 20, 2: 40}, 2, False, "To wait less, give each rank more cores."),
    ],
)
def test_the_verdict_for_a_model_that_takes_100_images_a_second(speeds, workers, streams, expected):
    rows = [{"loader": OURS, "workers": count, "images_per_second": speed} for count, speed in speeds.items()]
    assert expected in judge(rows, workers, 100, streams, has_transforms=False)


@pytest.mark.parametrize("augment", [data.Augment(), data.CropFlip(padding=0, flip=False)])
def test_dataloader_is_given_the_same_work(tmp_path, augment):
    preprocessing = data.Preprocessing(8, (0.4, 0.5, 0.6), (0.5,) * 3, crop_fraction=0.8)
    for images in (data.folder(kit.write_photos(tmp_path)).train, kit.patterns(size=10).train):
        loader = Loader(images, preprocessing, torch.device("cpu"), augment=augment)
        ((_, ours),) = loader.batches([MicroBatch(torch.arange(9).numpy())])
        theirs, labels = zip(*(Reference(images, preprocessing, augment)[n] for n in range(9)), strict=True)
        torch.testing.assert_close(ours.images, torch.stack(theirs), atol=2.01 / 255 / 0.5, rtol=0)
        assert ours.targets.tolist() == list(labels)
