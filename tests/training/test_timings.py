"""Where the time goes, on a made-up clock: a GPU that the host runs ahead of, and workers with a queue."""

import itertools
import time
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ddp_suite.backends.runtime import Runtime
from ddp_suite.bench import steps as bench_steps
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.workers import AHEAD
from ddp_suite.launch.world import World
from ddp_suite.training.heartbeat import Heartbeat, Status
from ddp_suite.training.progress import Meter
from ddp_suite.training.stopwatch import Stopwatch

WORKERS = 12
COMPUTE, SYNC, FIRST_STEP = 0.08, 0.02, 6


class Machine:
    """Stands in for the clock, `torch.cuda`, and the learner."""

    def __init__(self, monkeypatch, seconds_a_batch):
        self.now = self.gpu_is_free = self.gpu_was_idle = 0.0
        self.steps = self.timed_events = 0
        self.seconds_a_batch = seconds_a_batch
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(torch, "get_device_module", lambda _: self)
        hardware = SimpleNamespace(can_time_events=lambda _: True)
        self.runtime = Runtime(hardware=hardware, device=torch.device("meta"))
        self.stopwatch = Stopwatch(self.runtime)

    def Event(self, enable_timing):
        self.timed_events += enable_timing
        at = max(self.now, self.gpu_is_free)

        def query():
            self.now = max(self.now, at)
            return True

        return SimpleNamespace(
            at=at, record=lambda: None, query=query, elapsed_time=lambda e: 1000 * (e.at - at)
        )

    def batches(self, _=None):
        """In order, as DataLoader gives them."""
        ready = deque(self.now + (1 + n // WORKERS) * self.seconds_a_batch for n in range(AHEAD * WORKERS))
        while True:
            self.now = max(self.now, ready.popleft())
            ready.append(max(self.now, ready[-WORKERS]) + self.seconds_a_batch)
            yield SimpleNamespace(is_last=True), None

    def step(self, _, batches, measure_norm=False):
        self.stopwatch.begin_step()
        next(batches)
        self.stopwatch.lap("data")
        self.gpu_was_idle += max(0, self.now - self.gpu_is_free)
        for phase, seconds in (("compute", COMPUTE if self.steps else FIRST_STEP), ("sync_wait", SYNC)):
            self.gpu_is_free = max(self.now, self.gpu_is_free) + seconds
            self.now = max(self.now + 0.001, self.gpu_is_free - 0.15)  # The queue of launches has an end.
            self.stopwatch.lap(phase)
        self.steps += 1


@pytest.mark.parametrize("seconds_a_batch", [0.1, 1.5, 2.9, 8])
@pytest.mark.parametrize("steps_a_reading", [1, 4, 12])
def test_the_time_for_data_is_the_time_that_the_gpu_was_idle(monkeypatch, seconds_a_batch, steps_a_reading):
    machine = Machine(monkeypatch, seconds_a_batch)
    batches, seconds = machine.batches(), Counter()
    for step in range(1, 601):
        machine.step(step, batches)
        if step % steps_a_reading == 0:
            seconds.update(machine.stopwatch.read())
    assert sum(seconds.values()) == pytest.approx(machine.now)
    expected = {"data": machine.gpu_was_idle, "compute": FIRST_STEP + 599 * COMPUTE, "sync_wait": 600 * SYNC}
    assert dict(seconds) == pytest.approx(expected, abs=0.03 * machine.now)
    assert (machine.timed_events < 600) == (machine.gpu_was_idle < 1)


def test_a_rare_stall_counts_as_data_too(monkeypatch):
    machine = Machine(monkeypatch, 0.1)

    def with_hiccups():
        for number, batch in enumerate(machine.batches(), 1):
            machine.now += 15 * (number % 150 == 0)
            yield batch

    batches, seconds = with_hiccups(), Counter()
    for step in range(1, 601):
        machine.step(step, batches)
        seconds.update(machine.stopwatch.read() if step % 10 == 0 else {})
    assert seconds["data"] == pytest.approx(machine.gpu_was_idle, rel=0.03) and machine.gpu_was_idle > 55


@pytest.mark.parametrize("seconds_a_batch", [0.6, 1.3, 2.9])
def test_a_benchmark_gives_the_slower_of_the_workers_and_the_gpu(monkeypatch, seconds_a_batch):
    machine = Machine(monkeypatch, seconds_a_batch)
    monkeypatch.setattr(bench_steps, "Learner", lambda *_: machine)
    monkeypatch.setattr(bench_steps, "replace", lambda *_, **__: None)
    components = SimpleNamespace(
        model=None,
        task=None,
        full_micro_batches=lambda *_: itertools.repeat(MicroBatch(np.arange(4))),
        training_loader=lambda _: SimpleNamespace(workers=WORKERS, batches=machine.batches),
    )
    found = bench_steps.time_steps(components, machine.runtime, 3, loading=True)
    assert found.seconds == pytest.approx(max(COMPUTE + SYNC, seconds_a_batch / WORKERS), rel=0.05)


@pytest.mark.parametrize("autotunes, peak", [(True, 100), (False, 900)])
def test_speed_and_memory_leave_out_warming_up_once_there_is_more(autotunes, peak):
    heartbeat = Heartbeat(World(), 0, autotunes)

    def beat(step, seconds, memory, is_warming_up):
        heartbeat.beat(step, Status(Meter(count=10), None, {}, seconds, memory, is_warming_up, 0, False))
        return heartbeat.images_per_second, heartbeat.peak_memory_mib

    assert beat(1, 5, 900, True) == (2, 900)
    beat(2, 1, 100, False)
    assert beat(3, 7, 800, True) == (10, peak)


def test_the_first_pass_of_each_batch_size_is_warming_up(fit, monkeypatch):
    beat, flags = Heartbeat.beat, []
    monkeypatch.setattr(Heartbeat, "beat", lambda *all: flags.append(all[2].is_warming_up) or beat(*all))
    fit(trainer={"log_every_steps": 1})  # An epoch has batches of 16, 16, 16 and 2.
    assert flags == [True, False, False, True, False, False, False, False]
