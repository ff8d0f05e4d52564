"""The tree that the ranks' small messages go up."""

import functools
import operator
import runpy
from dataclasses import replace

import pytest
from harness import REPOSITORY

from ddp_suite.training.heartbeat import Status
from ddp_suite.training.progress import Meter

MANY = runpy.run_path(str(REPOSITORY / "benchmarks/many_ranks.py"))


def test_any_number_of_ranks_is_combined_in_their_order():
    for ranks in range(1, 70):
        assert MANY["simulate"]([[rank] for rank in range(ranks)], operator.add).value == list(range(ranks))


def test_the_status_of_12288_ranks_takes_13_small_hops_and_loses_nothing():
    statuses = list(map(MANY["status_of"], range(12288)))
    statuses[5000] = replace(statuses[5000], diverged_at=9, signal=15, wants_checkpoint=True)
    statuses[12287] = replace(statuses[12287], diverged_at=8, meter=Meter.of({"rare": 1e38}, 0))
    found = MANY["simulate"](statuses, Status.__add__)
    assert (found.hops, found.largest_bytes < 1000) == (13, True)
    total = found.value
    assert total.meter == functools.reduce(operator.add, (status.meter for status in statuses))
    assert (total.diverged_at, total.signal, total.wants_checkpoint) == (8, 15, False)
    assert (total.peak_memory_mib, total.seconds["data"]) == (12287, pytest.approx(0.2 * 12288))
