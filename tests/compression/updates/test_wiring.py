"""Calls that look right do the right thing, or are refused before any weight moves."""

import gc
import re
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lightning_efficient as le
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    Module,
    Steps,
    adamw,
    flat,
    local_sgd,
    network,
    take_step,
)
from tests.trainers import loader, make_trainer

PROCESS = Path("/proc/self")
on_linux = pytest.mark.skipif(not (PROCESS / "io").exists(), reason="needs Linux's counters")


def pass_the_module(place):
    ddp = DistributedDataParallel(model := network())
    given, optimizer = model if place == "inside" else nn.ModuleList([ddp]), adamw(ddp.parameters())
    handle = le.compress_updates(given, optimizer, sync_every=4, **PLAIN_AVERAGING)
    for step in range(10):
        take_step(ddp, optimizer, step)
    handle.synchronize()
    return flat(model)


@pytest.mark.parametrize("place", ["inside", "around"])
def test_a_ddp_wrapper_that_was_not_passed_stops_reducing(ranks, place):
    assert_close(ranks(2).run(pass_the_module, place)[1], local_sgd(2, 10, 4))


class Hidden(torch.optim.SGD):
    """Keeps master weights beside its state."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master = vars(self).setdefault("masters", {}).setdefault(weight, weight.clone())
            weight.copy_(master.sub_(weight.grad, alpha=self.param_groups[0]["lr"]))


def misuse(case, words):
    model = network()
    optimizer = (Hidden if case == "hidden" else adamw)(model.parameters())

    def train():
        if case == "late":
            le.compress_updates(model, optimizer)
        ddp = DistributedDataParallel(model)
        if case != "late":
            le.compress_updates(model[0] if case == "part" else ddp, optimizer)
        with ddp.join(enable=case.startswith("join")):
            for step in range(dist.get_rank() + (case != "join without inputs")):
                take_step(ddp, optimizer, step)

    with pytest.raises(ValueError, match=re.escape(words)):
        train()
    assert torch.equal(flat(model), flat(network()))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("part", "Pass the DDP wrapper as `model`"),
        ("late", "Wrap it first"),
        ("hidden", "Hidden steps a copy of the weights"),
        ("join", "`ddp.join()`"),
        ("join without inputs", "`ddp.join()`"),
    ],
)
def test_it_is_refused_before_any_weight_moves(ranks, case, words):
    ranks(2).run(misuse, case, words)


class Reset(Module):
    def on_fit_start(self):
        self.network.load_state_dict(network().state_dict())


def fit_twice_from_the_start():
    callback, module, runs = le.UpdateCompression(le.TargetDensityThreshold(0.002)), Reset(), []
    for _ in range(2):
        make_trainer(callbacks=[callback], limit_val_batches=0).fit(module, Steps(10))
        runs.append((flat(module), callback.handle.sent_bytes))
    return runs


def test_a_second_fit_from_the_same_weights_repeats_the_first(ranks):
    first, second = ranks(2).run(fit_twice_from_the_start)[1]
    assert_close(second, first, atol=0, rtol=0)


class Failing(Module):
    def on_train_batch_end(self, outputs, data, index):
        if index == 2:  # with an exchange under way
            raise ArithmeticError


def held_after_failures():
    counts, kept = [], []
    for _ in range(3):
        kept.append(callback := le.UpdateCompression(sync_every=3))
        with pytest.raises(ArithmeticError):
            make_trainer(callbacks=[callback], limit_val_batches=0).fit(Failing(), Steps(9))
        gc.collect()
        counts.append([len([*(PROCESS / each).iterdir()]) for each in ("task", "fd")])
    return counts


@on_linux
def test_a_failed_fit_leaks_no_thread_or_socket(ranks):
    for first, _, last in ranks(2).run(held_after_failures):
        assert all(after <= before for before, after in zip(first, last, strict=True))


class Written(L.Callback):
    """The bytes that the process writes, sockets included, by the kernel's count."""

    def on_train_start(self, *_):
        self.bytes = -self.count()

    def on_train_end(self, *_):
        self.bytes += self.count()

    def count(self):
        return int(re.search(r"wchar: (\d+)", (PROCESS / "io").read_text())[1])


def fit_with_buffers(steps, compressed):
    module, written, callback = Module(), Written(), le.UpdateCompression(measure_link=False)
    layers = nn.Linear(40, 512), nn.BatchNorm1d(512), nn.Linear(512, 1024), nn.Linear(1024, 3)
    module.network = nn.Sequential(*layers)
    module.register_buffer("constant", torch.arange(50_000.0))
    pieces = [callback, written] if compressed else [written]
    make_trainer(callbacks=pieces, val_check_interval=steps).fit(module, Steps(steps), loader([0]))
    counted = (callback.handle.sent_bytes, callback.handle.dense_bytes) if compressed else ()
    return written.bytes, *counted


@on_linux
def test_the_reported_bytes_are_those_on_the_wire_with_buffers(ranks):
    dense_wire = 4 * np.mean(ranks(2).run(fit_with_buffers, 8, False))
    wire, sent, dense = np.mean(ranks(2).run(fit_with_buffers, 32, True), axis=0)
    assert dense == pytest.approx(dense_wire, rel=0.02)
    assert dense_wire / wire > 400
    assert sent < wire < sent + 32 * 600  # gloo's envelopes, and Lightning's number for SIGTERM
