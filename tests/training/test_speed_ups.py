"""What saves time on a GPU, and can be seen on a CPU too."""

import pytest
from harness import PLAIN_NET, TINY, assert_same_weights


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "mode"), [("true", None), ("reduce-overhead", "reduce-overhead")])
def test_a_plain_sequential_gets_one_graph_for_each_real_batch_size(shell, asked, mode):
    job = [*TINY, *PLAIN_NET, "backend.nproc=2", "+dataset.train=44", "trainer.micro_batch_size=4"]
    run = shell.train(*job, "model._target_=gpu_kit.net_that_notes_its_graphs", f"backend.compile={asked}")
    for rank in (0, 1):
        assert (shell.folder / f"graphs-{rank}.txt").read_text() == f"{mode} 4\n{mode} 3\n"
    assert_same_weights(run.weights(), shell.train(*job, into="eager").weights())


@pytest.mark.slow
def test_evaluation_keeps_its_workers_between_epochs(shell):
    job = [*TINY, "trainer.epochs=3", "trainer.eval_batch_size=4"]
    run = shell.train(*job, "loader.workers=1", "+callbacks.notes._target_=gpu_kit.NotesWorkers")
    first, *later = (shell.folder / "workers.txt").read_text().splitlines()
    assert (first.count(","), later) == (1, [first, first])
    assert run.bits() == shell.train(*job, into="without").bits()
