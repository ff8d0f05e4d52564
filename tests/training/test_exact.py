"""sync=exact: one hash, whatever the rank count and whatever happens to the run."""

import pytest
from harness import TINY, assert_same_weights, trouble

# BatchNorm, dropout, augmentation, mixup, clipping and bf16. 4 steps an epoch; the last has 3 shards only.
EXACT = [
    *TINY,
    "+dataset.train=151",
    "trainer.batch_size=48",
    "trainer.eval_batch_size=4",
    "trainer.log_every_steps=3",
    "trainer.clip_grad_norm=1",
    "sync=exact",
    "sync.shards=12",
    "augment=mixup",
    "augment.cutmix=1",
    "model.dropout=0.3",
    "backend.precision=bf16",
]


@pytest.fixture(scope="module")
def serial(module_shell):
    return module_shell.train(*EXACT, "backend.nproc=1")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
def test_one_hash_on_any_rank_count(shell, serial, ranks):
    run = shell.train(*EXACT, f"backend.nproc={ranks}")
    assert (run.result["world_size"], run.result["backend"]["threads"]) == (ranks, 1)
    assert run.bits() == serial.bits()


@pytest.mark.slow
def test_the_hash_tells_runs_apart(shell, serial):
    assert shell.train(*EXACT, "backend.nproc=1", "sync.shards=6").bits() != serial.bits()


def test_killed_mid_epoch_on_four_ranks_and_finished_on_two(shell, serial):
    killed = [*trouble("SIGKILL", step=7, rank=3), "trainer.checkpoint_every_steps=2"]
    run = shell.train(*EXACT, "backend.nproc=4", *killed, status=1)
    assert run.result["status"] == "failed"
    run = shell.resume(run, "backend.nproc=2")
    assert run.result["resumed_at_steps"] in ([6], [4])  # Rank 0 may not have finished saving step 6.
    assert run.bits() == serial.bits()


@pytest.mark.slow
def test_running_statistics_are_the_average_over_the_shards(shell):
    """The first layer's batch mean is linear in the images, so its average is that of the whole batch."""
    one_step = [*TINY, "trainer.max_steps=1", "backend.nproc=1"]
    whole = shell.train(*one_step, into="whole").weights()
    sharded = shell.train(*one_step, "sync=exact", "sync.shards=5").weights()
    keys = ["features.0.1.running_mean", "features.0.1.num_batches_tracked"]
    assert_same_weights({key: sharded[key] for key in keys}, {key: whole[key] for key in keys}, 1e-6)
