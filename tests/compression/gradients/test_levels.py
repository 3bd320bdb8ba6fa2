"""The levels: what each sends and keeps, which is the default, and changing between them."""

import io
import logging
import math
import random
import time
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.nn.parallel import DistributedDataParallel

import lightning_efficient as le
from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.levels import level_for
from lightning_efficient.compression.wire.quantization import add_decoded, encode, scales_of
from tests.compression.gradients.test_optimizers import HandWritten
from tests.compression.probe import Experiment, Probe, assert_replicated, mean
from tests.stack import Stack, pieces
from tests.trainers import loader, make_trainer


@pytest.mark.parametrize("magnitude", [0, 1e-42, 1e-20, 1, 1e30])
def test_a_message_and_its_error_add_up_to_the_values(magnitude, device):
    values = (torch.randn(3000, 64).double() * magnitude * torch.rand(3000, 1)).float().to(device)
    message, decoded = encode(errors := values.clone()), torch.zeros_like(values)
    add_decoded(message, decoded)
    assert torch.equal(values - decoded, errors)
    assert values.nbytes > 7.5 * message.nbytes
    if magnitude > 1e-30:
        assert errors.double().norm() < 0.13 * values.double().norm()


@pytest.mark.parametrize("magnitude", [0, 1e-42, 1, 1e30, math.inf, math.nan])
def test_numba_quantizes_as_the_tensor_operators_do(magnitude):
    fused = pytest.importorskip("lightning_efficient.compression.kernels.numba_rows")
    values = (torch.randn(50, 64).double() * magnitude).float()
    message, expected = fused.encode(errors := values.clone()), encode(values.clone())
    if not math.isfinite(magnitude):
        assert not scales_of(message).isfinite().any()
        return
    assert torch.equal(message, expected)
    fused.add_decoded(message, decoded := torch.zeros_like(values))
    add_decoded(message, by_operators := torch.zeros_like(values))
    assert torch.equal(decoded, by_operators)
    assert torch.equal(values - decoded, errors)


def conserve(seed, device="cpu", level="quantized", kinds=5, tolerance=2e-5):
    shared = random.Random(seed)
    ddp = [{}, {"find_unused_parameters": True}, {"static_graph": True}][seed % 3]
    ddp |= {"gradient_as_bucket_view": shared.random() < 0.5}
    dtypes = [torch.float32, torch.float64, torch.complex64, torch.float16, torch.bfloat16]
    model = Probe(dtypes=dtypes[: [kinds, 1][seed % 2]], channels_last=seed % 2).to(device)
    run = Experiment(model, ddp, level=level)
    for step in range(12):
        run.scaler.scale = 2.0 ** shared.randint(0, 8)
        gradients = model.draw(step, run.rank)
        for index in range(1, len(gradients)) if "find_unused_parameters" in ddp else ():
            users = shared.choice([range(run.world_size), [0], []])
            gradients[index] = gradients[index] if run.rank in users else None
        overflows = step in (seed % 4, 7)
        if run.rank == shared.randrange(run.world_size) and overflows:
            gradients[0].view(-1)[-1] = [math.inf, math.nan][step % 2]
        before = [each.clone() for each in run.residuals()]
        assert run.step(gradients) != overflows
        assert not overflows or all(map(torch.equal, before, run.residuals()))
        assert run.state.non_finite_parameters == ["tied"] * overflows
    run.assert_conserved(tolerance)
    assert 0 < max(each.abs().max() for each in run.residuals()) < (2 if level != "sparse" else 99)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "seed"), [(size, x) for size in (2, 3) for x in range(6)] + [(5, 1)]
)
def test_quantized_gradients_are_conserved(ranks, size, seed):
    ranks(size).run(conserve, seed)


def saved(state):
    torch.save(state.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def bytes_and_resuming():
    first, second = (
        Experiment(Probe([(300, 200), (70,), (9000,)]), level="quantized") for _ in "ab"
    )
    assert first.run(range(3)) == [1, 1, 1]
    assert 7.3 < first.state.last_step.ratio < 7.6
    state = saved(first.state)
    assert not state["second_moment"]
    second.state.load_state_dict(state)
    for each in first, second:  # whose buckets differ at first
        each.run(range(3, 5))
    assert all(
        x.grad.equal(y.grad) for x, y in zip(first.model.weights, second.model.weights, strict=True)
    )


@pytest.mark.parametrize("size", [2, 3])
def test_it_sends_a_seventh_and_resumes_bit_for_bit(ranks, size):
    ranks(size).run(bytes_and_resuming)


def change_levels(levels):
    earlier = None
    for index, level in enumerate(levels):
        run = Experiment(level=level)
        if earlier is not None:
            run.state.load_state_dict(saved(earlier.state))
            run.given, run.applied = earlier.given, earlier.applied
        assert not run.step([math.inf * each for each in run.model.draw(0, 0)])
        run.run(range(5 * index, 5 * index + 4))
        (earlier := run).assert_conserved()
        assert bool(run.state.residuals()) == (level != "dense")
        if level == "dense":
            assert not any(any(each) for each in context_of(run.ddp).footprints().values())
            assert run.state.last_step.ratio == 1
            torch.testing.assert_close(
                run.model.tied.grad, mean(run.model.draw(5 * index + 3, run.rank)[0])
            )


@pytest.mark.parametrize("size", [2, 3])
def test_no_change_of_level_loses_a_gradient_and_dense_holds_nothing(ranks, size):
    ranks(size).run(change_levels, ["sparse", "quantized", "sparse", "dense", "quantized", "dense"])


def levels_of(builds, together=True, **settings):
    """Of each step, with an optimizer for each weight."""
    model = Probe([(40, 30), (30, 40)][: len(builds)])
    ddp = DistributedDataParallel(model)
    optimizers = [build([weight]) for build, weight in zip(builds, model.weights, strict=True)]
    state, levels = le.compress_gradients(ddp, optimizers, **settings), []
    for step in range(4):
        model.zero_grad()
        ddp(model.draw(step, dist.get_rank())).backward()
        for optimizer in optimizers if together else [optimizers[step % 2]]:
            optimizer.step()
        levels.append("s" if state.last_step.density < 1 else "q")
    assert_replicated(model.tied.detach())
    assert state.level[0] == levels[-1]
    assert not state.has_adjusted_betas or "s" in levels
    return "".join(levels)


@pytest.mark.parametrize(
    ("builds", "settings", "expected"),
    [
        ([optim.AdamW], {}, "ssss"),
        ([optim.SGD], {}, "ssss"),
        ([optim.Muon], {}, "qqqq"),
        ([partial(HandWritten, rule="sign")], {}, "qqqq"),
        ([optim.AdamW, optim.Muon], {}, "qqqq"),
        ([optim.AdamW, optim.SGD], {}, "qsss"),
        ([optim.Adam, optim.Adam], {"together": False}, "qqqq"),
        ([optim.Adam, optim.Adam], {"together": False, "level": "sparse"}, "ssss"),
        ([optim.Adam, optim.Adam], {"together": False, "encoding": "exponent"}, "ssss"),
        ([optim.AdamW], {"level": "quantized"}, "qqqq"),
    ],
)
def test_the_default_is_sparse_only_for_adam_or_sgd_with_one_loss(
    ranks, builds, settings, expected
):
    assert ranks(2).run(levels_of, builds, **settings) == [expected] * 2


def two_wrappers(is_gan, freezes):
    models = [DistributedDataParallel(torch.nn.Linear(8, 8)) for _ in range(2)]
    optimizers = [optim.Adam(each.parameters()) for each in models]
    states = list(map(le.compress_gradients, models, optimizers))
    for step in range(5):
        for each in optimizers:
            each.zero_grad()
        first, second = models
        if freezes:  # a step's pass reaches one model alone
            first, second = (first.module, second) if step % 2 else (first, second.module)
            for index, each in enumerate(models):
                each.requires_grad_(index == step % 2)
        second(first(torch.randn(4, 8))).square().mean().backward()
        for each in [optimizers[step % 2]] if is_gan else optimizers:
            each.step()
    return [each.level for each in states]


@pytest.mark.parametrize(("is_gan", "freezes"), [(False, False), (True, False), (True, True)])
def test_several_losses_show_across_wrappers(ranks, is_gan, freezes):
    assert (
        ranks(2).run(two_wrappers, is_gan, freezes)[0] == ["quantized" if is_gan else "sparse"] * 2
    )


@pytest.mark.parametrize(
    ("dense", "quantized", "level"),
    [(4, 1, "dense"), (30, 40, "dense"), (20, 5, "quantized"), (900, 120, "sparse")],
)
def test_the_mildest_level_that_hides_the_wait(dense, quantized, level):
    assert level_for(100, dense, quantized) == level


def choose(seconds_a_byte, build):
    """The link holds each collective up as the test says. Only the second rank's steps are long."""
    wait, said, seen = Peers.wait, io.StringIO(), {}

    def start():
        ddp = DistributedDataParallel(model := Probe([(40, 30)]))
        optimizer = build(list(model.weights))
        return ddp, optimizer, le.compress_gradients(ddp, optimizer, level="auto")

    def held_up(peers, work):
        with peers.stopwatch.waiting():
            time.sleep((peers.sent_bytes - seen.get(peers, 0)) * seconds_a_byte)
        seen[peers] = peers.sent_bytes
        wait(peers, work)

    (ddp, optimizer, state), levels = start(), []
    logging.getLogger("lightning_efficient").addHandler(handler := logging.StreamHandler(said))
    with patch.object(Peers, "wait", held_up):
        while not any(levels[-3:-2]):
            optimizer.zero_grad()
            time.sleep(0.1 * dist.get_rank())
            ddp(ddp.module.draw(len(levels), dist.get_rank())).backward()
            optimizer.step()
            levels.append(state.state_dict(synchronize=False)["levels"]["measured"])
            assert seconds_a_byte or not state.residuals()  # a fast link never sees compression
    logging.getLogger("lightning_efficient").removeHandler(handler)
    assert_replicated(ddp.module.tied.detach())
    assert said.getvalue().count(f"has chosen level='{state.level}'") == (dist.get_rank() == 0)
    *_, resumed = start()
    resumed.load_state_dict(saved(state))
    return state.level, resumed.level, bool(state.residuals())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("speed", "build", "level"),
    [
        (0, optim.AdamW, "dense"),
        (1.3e-5, optim.AdamW, "quantized"),
        (1e-4, optim.AdamW, "sparse"),
        (1e-4, optim.Muon, "quantized"),
    ],
)
def test_auto_is_chosen_once_by_all_ranks_and_saved(ranks, speed, build, level):
    assert ranks(2).run(choose, speed, build) == [(level, level, level != "dense")] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"level": "int4"},
        {"level": "quantized", "threshold": 0.1},
        {"level": "dense", "encoding": "sign"},
        {"level": "auto", "measure_link": False},
    ],
)
def test_settings_that_contradict_each_other(settings):
    with pytest.raises(ValueError, match=f"(?=.*`level)(?=.*`{[*settings][-1]})"):
        le.GradientCompression(**settings)


def in_a_trainer(level):
    class Signing(Stack):
        def configure_optimizers(self):
            return optim.RMSprop(self.parameters(), 1e-3)

    def train(*callbacks):
        settings = pieces(["precision", "accumulation"], *callbacks)
        make_trainer(**settings).fit(model := Signing(overflow_at=(4, 1)), loader([0] * 12))
        return model.flat() - Stack().flat()

    own, dense = train(callback := le.GradientCompression(level=level)), train()
    assert_replicated(own)
    assert callback.state.settings.level == level
    return callback.state.level, float((own - dense).norm() / dense.norm())


@pytest.mark.parametrize(
    ("level", "used", "most"),
    [(None, "quantized", 0.3), ("quantized", "quantized", 0.3), ("dense", "dense", 1e-3)],
)
def test_a_trainer_with_loss_scaling_follows_dense_ddp(ranks, level, used, most):
    chosen, distance = ranks(2).run(in_a_trainer, level)[0]
    assert (chosen, distance < most) == (used, True)
