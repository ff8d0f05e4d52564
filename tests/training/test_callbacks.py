"""What a user's callback may ask of the Trainer."""

import kit
import pytest
from harness import TINY, assert_same_weights, trouble

from ddp_suite.callbacks import WeightAveraging


@pytest.mark.parametrize("more", [[], [WeightAveraging()]])
def test_save_weights_writes_those_of_this_step(fit, more):
    run = fit(callbacks=[*more, kit.Trouble("save", 6)])
    stopped = fit(callbacks=more, trainer={"max_steps": 6}, into="stopped")
    assert sorted(file.name for file in (run.path / "checkpoints").iterdir()) == [
        "best.pt",
        "last.pt",
        "mid.pt",
        "previous.pt",
    ]
    assert_same_weights(run.weights("mid"), stopped.weights(), tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "asker"), [(1, 0), (2, 0), (2, 1)])
def test_request_stop_makes_this_step_the_last(shell, ranks, asker):
    long = [*TINY, "+dataset.train=1000", f"backend.nproc={ranks}"]
    result = shell.train(*long, *trouble("request_stop", 30, asker)).result
    assert (result["status"], result["steps"], result["stopped_early"]) == ("finished", 30, True)


@pytest.mark.slow
def test_an_error_in_on_end_leaves_a_finished_run_finished(shell):
    run = shell.train(*TINY, "backend.nproc=2", "+callbacks.late._target_=kit.FailsAtTheEnd")
    assert (run.result["status"], run.result["error"]) == ("finished", None)
    assert "callbacks.late failed at the end" in run.output and "the notice was not sent" in run.output
