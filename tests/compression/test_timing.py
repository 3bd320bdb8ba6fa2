"""Compression's times, the estimate of dense DDP's, and the verdict, on a machine of any speed."""

import itertools
import logging
import time
import uuid
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lightning_efficient as le
from lightning_efficient._shared.peers import Peers
from lightning_efficient._shared.stopwatch import Stopwatch, clock_of
from lightning_efficient.compression import timing
from lightning_efficient.compression.timing import LinkSpeed, Timekeeper, Timing
from tests.sharded.models import mesh_of

CPU = torch.device("cpu")
MS_A_BYTE = LinkSpeed(latency=0.002, seconds_a_byte=0.001, processor_share=0, bytes_a_second=1e3)
INSTANT, CRAWLING = LinkSpeed(0, 0, 0, 1e12), LinkSpeed(0, 1, 0, 1)


@pytest.mark.parametrize(
    ("buckets", "dense_bytes", "processor_share", "ms"),
    [
        ([], 30, 0, 2 + 30),
        ([(0, 10), (1, 20)], 30, 0, 2 + 20),  # the first has left before the second is ready
        ([(0, 10), (0.004, 20)], 30, 0, 2 + 6 + 20),  # the second queues
        ([(0, 10), (1, 20)], 35, 0, 2 + 20 + 5),
        ([(0, 10), (1, 20)], 30, 0.5, 2 + 20 + 5),
    ],
)
def test_dense_waits_worked_out_by_hand(buckets, dense_bytes, processor_share, ms):
    link = MS_A_BYTE._replace(processor_share=processor_share)
    assert 1e3 * link.dense_wait(buckets, dense_bytes) == pytest.approx(ms)


class Device:
    """A clock that the test moves. Like a GPU, it may be ``behind`` what the host has queued."""

    def __init__(self):
        self.ms = self.behind = 0
        self.peers = Peers(None)
        self.peers.stopwatch = Stopwatch(lambda: Event(self))
        self.keeper = Timekeeper("Compression", self.peers, ())
        self.keeper.link = MS_A_BYTE

    def step(self, compute, wait, **settings):
        """Two buckets, 4 ms of backward apart. Dense would wait 28 ms."""
        stopwatch = self.peers.stopwatch
        stopwatch.bucket_is_ready(0, 10)
        with stopwatch.working():
            self.ms += compute
        self.ms += 4
        stopwatch.bucket_is_ready(1, 20)
        with stopwatch.working(), stopwatch.waiting():
            self.ms += wait
        with stopwatch.waiting():  # as in a save
            self.ms += 1000
        self.keeper.end_lap(1, 30, **settings)


class Event:
    def __init__(self, device):
        self.device, self.ms = device, device.ms

    def query(self):
        return self.ms <= self.device.ms - self.device.behind

    def elapsed_time(self, later):
        assert self.query()
        assert later.query()
        return later.ms - self.ms


def ms_of(times):
    return pytest.approx((times.wait_ms, times.compute_ms, times.dense_wait_ms))


def test_a_wait_that_the_link_does_not_explain_counts_for_dense_too():
    device = Device()
    device.step(compute=7, wait=1)
    assert ms_of(device.keeper.latest) == (1, 7, 28)
    for _ in range(40):
        device.step(compute=7, wait=502)
    assert ms_of(device.keeper.latest) == (502, 7, 528)
    assert not device.keeper.is_losing


def test_a_device_that_is_behind_is_read_later_and_never_waited_for():
    device = Device()
    device.behind = 1500
    device.step(compute=1, wait=0)
    assert device.keeper.latest is device.keeper.mean is None
    device.step(compute=2, wait=0)
    assert device.keeper.latest.compute_ms == pytest.approx(1)
    device.behind = 0
    device.step(compute=3, wait=0)
    assert device.keeper.latest.compute_ms == pytest.approx(3)


def test_the_mean_leaves_out_the_start():
    device = Device()
    for compute in [9000, 4, 6]:
        device.step(compute, wait=0)
    assert device.keeper.mean.compute_ms == pytest.approx(5)
    for compute in [50] * 17 + [1, 2]:
        device.step(compute, wait=0)
    assert device.keeper.mean.compute_ms == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("computes", "warmup", "said_at"),
    [
        ([36] * 60, 0, 30),
        ([36] * 60, 5, 35),
        ([34] * 60, 0, None),  # within the estimate's own error
        ([500] * 20 + [5] * 40, 0, None),
        ([5] * 22 + [10**6] * 3 + [5] * 35, 0, None),
        ([5] * 25 + [36] * 35, 0, 45),
    ],
)
def test_the_verdict(caplog, computes, warmup, said_at):
    device, said = Device(), []
    for step, compute in enumerate(computes, 1):
        device.step(compute, wait=0, is_warmup=step <= warmup)
        said += [step] * len(caplog.records)
        caplog.clear()
    assert said == ([said_at] if said_at else [])
    assert device.keeper.is_losing == bool(said_at)
    for _ in range(30):
        device.step(compute=5, wait=0)
    assert not device.keeper.is_losing


@pytest.mark.parametrize(
    ("speed", "model_bytes", "hiccup_at"),
    [*itertools.product([1e6, 1e8, 1e11], [10**6, 10**10], [None, 3, 5, 7])],
)
def test_the_link_is_measured_with_few_bytes(monkeypatch, speed, model_bytes, hiccup_at):
    trials = []

    def trial(peers, size):
        hiccup = 0.5 * (len(trials) == hiccup_at)
        trials.append(timing._Trial(0.003 + size / speed + hiccup, 0, size))
        return trials[-1]

    monkeypatch.setattr(timing, "_trial", trial)
    link = timing.measure_link(Peers(None), model_bytes)
    assert link.seconds(model_bytes) == pytest.approx(0.003 + model_bytes / speed, rel=0.01)
    is_clear = trials[-1].sent_bytes / speed > 0.003
    assert link.bytes_a_second == (pytest.approx(speed, 0.01) if is_clear else None)
    assert sum(each.sent_bytes for each in trials) < max(model_bytes / 20, 200_000)


class Run:
    """Either compression in a plain loop: under DDP or, on four ranks, between sharded replicas."""

    def __init__(self, kind, **settings):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.is_sharded = dist.get_world_size() == 4
        if self.is_sharded:
            for module in self.model[0], self.model:
                fully_shard(module, mesh=mesh_of((2, 2)))
        else:
            self.model = DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        if kind == "updates":
            self.handle = le.compress_updates(self.model, self.optimizer, sync_every=4, **settings)
        else:
            self.handle = le.compress_gradients(self.model, self.optimizer, **settings)
        self.timing = self.handle.timing

    def step(self, count=1):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.model(torch.randn(4, 8)).square().mean().backward()
            self.optimizer.step()


on_every_kind = pytest.mark.parametrize(
    ("kind", "world_size"), [*itertools.product(["gradients", "updates"], [2, 3, 4])]
)


@contextmanager
def messages():
    handler, logger = BufferingHandler(99), logging.getLogger("lightning_efficient")
    logger.addHandler(handler)
    yield handler.buffer
    logger.removeHandler(handler)


def verdicts(kind):
    run = Run(kind)
    assert 0 <= run.handle.sent_bytes - run.timing.link_test_bytes < 999
    assert run.timing.link.latency > 0
    assert run.timing.link.bytes_a_second is None  # too small a model to tell
    with messages() as said:
        run.timing.link = CRAWLING
        run.step(36)
        assert (said, run.timing.is_losing) == ([], False)
        # On this link nothing hides behind the backward pass.
        dense_bytes = run.handle.dense_bytes / 36
        assert run.timing.mean.dense_wait_ms == pytest.approx(1e3 * dense_bytes, rel=0.1)
        run.timing.measure_link()
        run.timing.link = INSTANT
        run.step(20)
    assert run.timing.is_losing
    return [record.getMessage() for record in said]


@pytest.mark.sweep
@on_every_kind
def test_one_rank_says_once_that_it_is_losing(ranks, kind, world_size):
    (message,), *others = ranks(world_size).run(verdicts, kind)
    assert message.startswith(f"{kind[:-1].capitalize()} compression is losing time on this link")
    assert not any(others)


def measured_later(kind):
    with pytest.raises(ValueError, match="`measure_link` is True on rank 0 and False"):
        Run(kind, measure_link=dist.get_rank() == 0)  # or rank 0 would wait in its test for good
    run = Run(kind, measure_link=False)
    run.step(36)
    assert run.timing.mean.compute_ms > 0
    assert run.timing.link is run.timing.mean.dense_wait_ms is None
    assert (run.timing.link_test_bytes, run.timing.is_losing) == (0, False)
    with torch.profiler.profile(record_shapes=True) as profile:
        run.timing.measure_link()
    reduced = [e.input_shapes[0][0] for e in profile.events() if e.name == "gloo:all_reduce"]
    assert 0 < 4 * sum(reduced) < run.timing.link_test_bytes < 4 * sum(reduced) + 999  # its tables
    run.step(8)
    assert run.timing.mean.dense_wait_ms > 0


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["gradients", "updates"])
@pytest.mark.parametrize("world_size", [2, 4])
def test_the_link_test_can_be_put_off_and_its_bytes_are_counted(ranks, kind, world_size):
    ranks(world_size).run(measured_later, kind)


def with_a_late_peer(kind, key):
    """The last replica starts a step only 50 ms after rank 0 has begun to wait for it."""
    run, store = Run(kind), dist.group.WORLD.get_group_store()
    run.step(7)
    stopwatch = run.timing._peers.stopwatch
    waiting, buckets = stopwatch.waiting, []

    @contextmanager
    def announced():
        with waiting():
            store.set(key, "")
            buckets.append(sum(size for *_, size in stopwatch._lap.buckets.values()))
            yield

    if dist.get_rank() == 0:
        stopwatch.waiting = announced
    elif dist.get_rank() >= dist.get_world_size() - 1 - run.is_sharded:
        store.wait([key])
        time.sleep(0.05)
    before = run.handle.dense_bytes
    run.step()
    return run.timing.latest, buckets[-1:], run.handle.dense_bytes - before


@on_every_kind
def test_waiting_for_a_peer_is_a_wait(ranks, kind, world_size):
    times, buckets, dense_bytes = ranks(world_size).run(with_a_late_peer, kind, uuid.uuid4().hex)[0]
    assert times.wait_ms >= 50 / (4 if kind == "updates" else 1)
    assert times.compute_ms > 0
    assert buckets == [pytest.approx(dense_bytes, abs=4)]  # all of which may overlap backward


def synchronized_before_every_exchange():
    run, ticks = Run("updates"), itertools.count()
    run.step(4)
    device, waits = Device(), run.timing._peers.stopwatch

    def now():
        device.ms = next(ticks)
        return Event(device)

    waits._now = now
    for _ in range(4):
        run.step(3)
        run.handle.synchronize()
    return run.timing.latest.wait_ms


def test_exchanges_before_validation_are_timed(ranks):
    assert min(ranks(2).run(synchronized_before_every_exchange)) > 0


def overflow_and_close():
    run = Run("gradients")
    run.step(2)
    before = run.timing.latest
    (run.model(torch.ones(1, 8)).sum() * torch.inf).backward()
    assert isinstance(before, Timing)
    assert run.timing.latest is before
    run = Run("updates")
    run.handle.close()
    assert not any(each._post_accumulate_grad_hooks for each in run.model.parameters())


def test_a_skipped_step_is_not_timed_and_no_hook_stays(ranks):
    ranks(2).run(overflow_and_close)


def test_a_device_is_timed_by_its_own_clock(device):
    stopwatch = Stopwatch(clock_of(torch.device(device, 0)))
    with stopwatch.working(), stopwatch.waiting():
        torch.cuda._sleep(10**9) if device == "cuda" else time.sleep(0.11)
    lap = stopwatch.end_lap()
    assert lap.is_over == (device == "cpu")
    torch.get_device_module(device).synchronize()
    assert lap.is_over
    assert lap.read().wait > 0.1
