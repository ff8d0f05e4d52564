"""What must not grow with the length of a run, or with images times classes."""

import re

import pytest
from harness import MPIEXEC, TINY, TRAIN, needs_mpi, runs_in

from ddp_suite.runs.folder import RunFolder


@pytest.mark.slow
def test_evaluation_does_not_keep_the_logits_memory_and_its_peak_is_recorded(shell):
    job = [
        *TINY,
        "+dataset.classes=12000",
        "trainer.max_steps=1",
        "trainer.eval_batch_size=128",
        "model.width=4",
    ]
    job += ["+callbacks.memory._target_=kit.SaysMemory"]
    runs = [shell.train(*job, f"+dataset.val={count}", into=str(count)) for count in (128, 12000, 6000)]
    few, many, with_auc = (run.result["peak_memory_mib"] for run in runs)
    logits = 4 * 12000**2 / 2**20
    assert many - few < logits / 5
    assert with_auc - few == pytest.approx(logits / 2, rel=0.3)  # AUC needs every probability.
    held = [float(re.findall(r"Holding (\S+) MiB", run.output)[0]) for run in runs]
    assert held[2] - held[0] < logits / 5  # And they are given back.


@pytest.mark.slow
@needs_mpi
def test_peak_memory_is_the_same_however_the_ranks_were_started(shell):
    shell.spawn(*TRAIN, *TINY, "backend.nproc=2", "hydra.run.dir=forked").wait()
    shell.spawn(*MPIEXEC, *TRAIN, *TINY, "backend.nproc=2", "hydra.run.dir=launched").wait()
    forked, launched = (run.result["peak_memory_mib"] for run in runs_in(shell.folder))
    assert forked == pytest.approx(launched, rel=0.1)


@pytest.mark.slow
def test_a_checkpoint_does_not_hold_the_history_and_the_result_has_it_all(shell):
    job = [*TINY, "+dataset.train=16", "model.width=2"]
    short, long = (shell.train(*job, f"trainer.epochs={n}", into=str(n)) for n in (3, 60))
    sizes = [(run.path / "checkpoints/last.pt").stat().st_size for run in (short, long)]
    assert sizes[1] - sizes[0] < 200
    assert long.result["history"]["val_loss"] == [r["metrics"]["val_loss"] for r in long.records("epoch")]


def test_records_are_read_on_from_where_the_last_reading_ended(tmp_path):
    folder = RunFolder(tmp_path)
    first, second = (
        {"kind": "step", "step": n, "epoch": 1, "time": 0, "elapsed": 0, "metrics": {}} for n in (1, 2)
    )
    folder.append_record(first)
    folder.append_record(second)
    whole = folder.metrics_file.read_bytes()
    folder.metrics_file.write_bytes(whole[:-5])
    records, offset = folder.records_from(0)
    folder.metrics_file.write_bytes(whole)
    assert (records, folder.records_from(offset)) == ([first], ([second], len(whole)))
