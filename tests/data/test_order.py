from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ddp_suite.data import ArrayImages
from ddp_suite.data.order import Order, evaluation_batches
from ddp_suite.data.randomness import Draws, _hashes
from ddp_suite.data.splits import hold_out, subset

ranks, per_step = st.integers(1, 9), st.integers(1, 24)


def deal(order, start, stop, micro_batches, ranks):
    return [list(order.micro_batches(start, stop, micro_batches, rank, ranks)) for rank in range(ranks)]


@given(
    st.integers(2, 300), st.integers(2, 70), st.tuples(per_step, ranks), st.tuples(per_step, ranks), st.data()
)
def test_each_sample_once_an_epoch_across_any_resume(size, batch_size, before, after, data):
    order = Order(size, batch_size, seed=data.draw(st.integers(-5, 2**40)))
    steps = 2 * order.steps_per_epoch
    resume = data.draw(st.integers(0, steps))
    hands = deal(order, 0, resume, *before) + deal(order, resume, steps, *after)
    micro_batches = sorted(
        (micro_batch for hand in hands for micro_batch in hand),
        key=lambda micro_batch: (micro_batch.step, micro_batch.index),
    )
    for epoch in (0, 1):
        assert sorted(
            n for micro_batch in micro_batches if micro_batch.epoch == epoch for n in micro_batch.samples
        ) == list(range(size))
    unbroken = np.concatenate([samples for _, _, samples, _ in order.steps(0, steps)])
    assert (
        np.concatenate([micro_batch.samples for micro_batch in micro_batches]).tolist() == unbroken.tolist()
    )
    assert all(
        len(micro_batch.samples) != 1 and micro_batch.step_size <= batch_size + 1
        for micro_batch in micro_batches
    )


@given(st.integers(2, 300), st.integers(2, 70), per_step, ranks)
def test_all_ranks_take_part_in_every_round(size, batch_size, micro_batches, ranks):
    order = Order(size, batch_size, seed=0)
    hands = deal(order, 0, order.steps_per_epoch, micro_batches, ranks)
    assert (
        len({tuple((micro_batch.step, micro_batch.is_last) for micro_batch in hand) for hand in hands}) == 1
    )
    assert sum(micro_batch.is_last for micro_batch in hands[0]) == order.steps_per_epoch
    assert all(len(micro_batch.samples) for micro_batch in hands[0]), (
        "rank 0's running statistics are the ones saved"
    )


@given(st.integers(1, 200), st.integers(1, 40), ranks)
def test_evaluation_has_the_same_cuts_on_any_rank_count(size, batch_size, ranks):
    dealt = [
        s.samples.tolist() for rank in range(ranks) for s in evaluation_batches(size, batch_size, rank, ranks)
    ]
    assert sorted(dealt) == [
        list(range(size))[start : start + batch_size] for start in range(0, size, batch_size)
    ]


def test_order_changes_with_epoch_and_seed():
    orders = [
        samples.tolist() for seed in (0, 1, 2**32) for _, _, samples, _ in Order(30, 30, seed).steps(0, 3)
    ]
    assert len({tuple(order) for order in orders}) == 9


def test_the_hash_is_splitmix64_and_draws_are_uniform():
    assert _hashes(0, np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    numbers = Draws(0, 0, np.arange(20000)).uniform(3)
    assert abs(np.histogram(numbers, 10, (0, 1))[0] / 6000 - 1).max() < 0.05
    assert abs(np.corrcoef(numbers.T) - np.eye(3)).max() < 0.03
    assert (Draws(0, 0, np.array([77, 5])).uniform(3) == numbers[[77, 5]]).all()


def numbered(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    return ArrayImages(np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1), labels)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.floats(0.05, 0.5), st.integers(0, 9))
def test_the_hold_out_is_a_stratified_partition(class_sizes, fraction, seed):
    train, val = hold_out(numbered(class_sizes), fraction, seed)
    assert sorted(train.pixels.flatten().tolist() + val.pixels.flatten().tolist()) == list(
        range(sum(class_sizes))
    )
    assert set(train.labels) == set(range(len(class_sizes)))
    held, share = Counter(val.labels), len(val) / sum(class_sizes)
    assert all(abs(held[label] - share * size) < 2.5 for label, size in enumerate(class_sizes))


def test_cuts_follow_their_seed_and_a_subset_has_every_class():
    images = numbered([100, 20, 1])
    held = [hold_out(images, 0.1, seed)[1] for seed in (0, 0, 1)]
    assert Counter(held[0].labels) == {0: 10, 1: 2}
    assert held[0].fingerprint() == held[1].fingerprint() != held[2].fingerprint()
    assert Counter(images.labels[subset(images.labels, 7, seed=0)]) == {0: 5, 1: 1, 2: 1}
