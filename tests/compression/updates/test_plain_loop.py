"""``compress_updates`` on real ranks, against local SGD by hand and against what is conserved."""

import copy
import inspect
import io
import random
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lightning_efficient as le
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    ScheduleFree,
    adamw,
    assert_all_equal,
    batch,
    counted_collectives,
    flat,
    local_sgd,
    loss_of,
    network,
    sgd,
    take_step,
)


def start(build=adamw, model=None, ddp=None, **settings):
    model = DistributedDataParallel(model or network(), **ddp or {})
    optimizer = build(model.parameters())
    return model, optimizer, le.compress_updates(model, optimizer, **settings)


def train(steps, build=adamw, **settings):
    model, optimizer, handle = start(build, **settings)
    for step in range(steps):
        take_step(model, optimizer, step)
    before = flat(model)
    handle.synchronize()
    return before, flat(model)


@pytest.mark.parametrize(
    ("world_size", "build", "ddp"),
    [
        (2, adamw, {}),
        (3, adamw, {"find_unused_parameters": True}),
        (2, sgd, {"static_graph": True}),
        (3, sgd, {"gradient_as_bucket_view": True}),
    ],
)
def test_plain_averaging_is_local_sgd(ranks, world_size, build, ddp):
    results = ranks(world_size).run(train, 10, build, ddp=ddp, sync_every=4, **PLAIN_AVERAGING)
    assert not torch.equal(results[0][0], results[1][0])
    assert_all_equal([weights for _, weights in results])
    assert_close(results[0][1], local_sgd(world_size, 10, 4, build))


def test_two_ranks_agree_after_a_full_exchange(ranks):
    results = ranks(2).run(train, 8, sync_every=4, **PLAIN_AVERAGING)
    assert_all_equal([*results[0], *results[1]])


def test_the_outer_optimizer_is_nesterov_sgd(ranks):
    settings = PLAIN_AVERAGING | {"outer_lr": 0.7, "outer_momentum": 0.9, "sync_every": 3}
    outer = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
    assert_close(ranks(2).run(train, 12, **settings)[0][1], local_sgd(2, 12, 3, outer=outer))


class Recorded(torch.optim.AdamW):
    """Sums its own steps, between all hooks."""

    travel = 0

    def step(self):
        weights = [each for group in self.param_groups for each in group["params"]]
        before = torch.nn.utils.parameters_to_vector(weights).detach()
        with torch.no_grad():  # torch adds the wrapper with the hooks once an AdamW has been made
            inspect.unwrap(torch.optim.AdamW.step)(self)
        self.travel += (torch.nn.utils.parameters_to_vector(weights).detach() - before).double()


def conserve(seed):
    """Random settings, with validations and saves at random steps."""
    draw = random.Random(seed)
    every = draw.randint(1, 5)
    rules = None, le.TargetDensityThreshold(0.002), 0.02, le.AdaptiveThreshold(max_density=0.05)
    settings = {
        "threshold": rules[seed % 4],
        "sync_every": every,
        "overlap": draw.randint(0, every),
        "encoding": draw.choice(["exponent", "sign", "bfloat16", "float32"]),
        "kernels": draw.choice(["auto", "torch"]),
        "outer_lr": draw.choice([None, 1, 2.5]),
    }
    model = network()
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 0.003}]
    optimizer, first = Recorded(groups, lr=0.01, weight_decay=0), flat(model)
    handle = le.compress_updates(model, optimizer, **settings)
    for step in range(20):
        take_step(model, optimizer, step)
        draw.choice([handle.synchronize, handle.state_dict, *[tuple] * 6])()
    own = flat(model)
    handle.synchronize()
    shared = flat(model)
    residual = handle.state_dict()["optimizers"][0]["residual"]
    waiting = -torch.cat([residual[name].flatten() for name, _ in model.named_parameters()])
    return first, own, shared, waiting, optimizer.travel, handle.outer_lrs[0]


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [2, 3])
def test_no_update_is_lost(ranks, world_size):
    for seed in range(10):
        first, _, shared, waiting, travel, rate = zip(
            *ranks(world_size).run(conserve, seed), strict=True
        )
        assert_all_equal(shared)
        assert waiting[0].norm() > 0.01
        assert (shared[0] - first[0]).norm() > 0.01
        expected = first[0] + rate[0] * torch.stack(travel).mean(0)
        assert_close(shared[0] + rate[0] * waiting[0], expected.float(), atol=3e-6, rtol=0)


def collectives_by_step(**settings):
    model, optimizer, _ = start(model=network(norm=True), sync_every=5, **settings)
    scaler, counts = le.LossScaler(model, "bf16-mixed"), []
    for step in range(12):
        with counted_collectives() as seen:
            optimizer.zero_grad()
            window, backward = [batch(step), batch(step + 50)], lambda x: scaler.scale(x).backward()
            le.accumulate(
                model, window, partial(loss_of, model), weight="samples", backward=backward
            )
            scaler.step(optimizer)
            scaler.update()
        counts.append(len(seen))
    return counts


def test_nothing_is_sent_between_exchanges(ranks):
    assert ranks(2).run(collectives_by_step) == [[0, 0, 0, 0, 2] * 2 + [0, 0]] * 2
    assert ranks(3).run(collectives_by_step, overlap=False) == [[0, 0, 0, 0, 4] * 2 + [0, 0]] * 3


def shared_by_step(overlap):
    model, optimizer, handle = start(sync_every=4, overlap=overlap)
    seen = [flat(model)]
    for step in range(11):
        take_step(model, optimizer, step)
        with handle.shared_weights():
            seen.append(flat(model))
    return torch.stack(seen)


@pytest.mark.parametrize(("overlap", "landings"), [(False, [4, 8]), (True, [6, 10]), (4, [8])])
@pytest.mark.parametrize("world_size", [2, 3])
def test_an_exchange_lands_after_its_overlap(ranks, world_size, overlap, landings):
    seen = ranks(world_size).run(shared_by_step, overlap)
    assert_all_equal(seen)
    assert (seen[0].diff(dim=0).any(dim=1).nonzero().flatten() + 1).tolist() == landings


def skip_alone(kind):
    model = DistributedDataParallel(network())
    optimizer, settings = adamw(model.parameters()), PLAIN_AVERAGING | {"sync_every": 3}
    if kind == "ours":
        le.compress_updates(model, optimizer, **settings)  # the handle need not be kept
        scaler = le.LossScaler(model)
    else:
        scaler = torch.amp.GradScaler("cpu")
        le.compress_updates(model, optimizer, scaler=scaler, **settings)
    for step in range(6):
        optimizer.zero_grad()
        factor = torch.inf if (dist.get_rank(), step) in SKIPS else 1
        scaler.scale(factor * loss_of(model, batch(step))).backward()
        scaler.step(optimizer)
        scaler.update()
        dist.barrier()  # which would hang if the ranks exchanged on different steps
    return flat(model), scaler.get_scale()


SKIPS = (1, 0), (1, 2), (0, 4)


def step_unless_skipped(model, optimizer, step, rank):
    if (rank, step) not in SKIPS:
        take_step(model, optimizer, step, rank)


@pytest.mark.parametrize("kind", ["ours", "torch's"])
def test_a_rank_skips_its_own_overflow(ranks, kind):
    weights, scales = zip(*ranks(2).run(skip_alone, kind), strict=True)
    assert scales == (2.0**15, 2.0**14)
    assert_close(weights[1], local_sgd(2, 6, 3, step=step_unless_skipped))


def step_through_an_unknown_scaler():
    for fused in (False, True):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        first, second = (torch.optim.AdamW(model[i].parameters(), fused=fused) for i in (0, 3))
        le.compress_updates(model, [first, second], measure_link=False)
        first.step()
        scaler.scale(loss_of(model, batch(0))).backward()
        with pytest.raises(ValueError, match="`scaler=` to `compress_updates`"):
            scaler.step(second)
        assert torch.equal(flat(model), flat(network()))
    torch.amp.GradScaler("cpu", enabled=False).step(first)


def test_a_scaler_that_was_not_passed_is_refused_before_a_weight_moves(ranks):
    ranks(2).run(step_through_an_unknown_scaler)


def fail_on_one_rank(scaled):
    model, optimizer, _ = start(sync_every=4)
    scaler = le.LossScaler(model, max_consecutive_skips=2) if scaled else None
    try:
        for step in range(20):
            optimizer.zero_grad()
            loss = loss_of(model, batch(step)) * (torch.nan if dist.get_rank() == 1 else 1)
            (scaler.scale(loss) if scaler else loss).backward()
            (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
            dist.barrier()
    except (le.LossScaleError, FloatingPointError) as error:
        return step, type(error), str(error)


@pytest.mark.parametrize(
    ("scaled", "kind", "words"),
    [
        (True, le.LossScaleError, "On rank 1: 3 steps in a row"),
        (False, FloatingPointError, "weights of rank 1 are no longer finite"),
    ],
)
def test_one_ranks_failure_ends_all(ranks, scaled, kind, words):
    for step, raised, message in ranks(3).run(fail_on_one_rank, scaled):
        assert (step, raised) == (3, kind)
        assert words in message


def uneven():
    model, optimizer, handle = start(sync_every=2)
    for step in range(3 + 4 * dist.get_rank()):
        take_step(model, optimizer, step)
    handle.state_dict()
    if dist.get_rank():
        take_step(model, optimizer, 0)
    return flat(model) if handle.state_dict() else None


def test_ranks_may_take_different_numbers_of_steps(ranks):
    assert_all_equal(ranks(3).run(uneven))


def buffers():
    model = network(norm=True)
    model.register_buffer("constant", torch.arange(50_000.0))
    model.register_buffer("cache", torch.ones(1 + dist.get_rank()), persistent=False)
    model.register_buffer("order", torch.eye(2, dtype=torch.bool)[dist.get_rank()])
    optimizer = adamw(model.parameters())
    handle = le.compress_updates(model, optimizer)
    for step in range(3):
        take_step(model, optimizer, step)
    own, before = model[1].running_var.clone(), handle.sent_bytes
    handle.synchronize()
    return own, model.state_dict(), handle.sent_bytes - before


def test_only_buffers_that_differ_are_sent(ranks):
    own, states, sent = zip(*ranks(2).run(buffers), strict=True)
    assert_close(states[0], states[1], atol=0, rtol=0)
    assert_close(states[1]["1.running_var"], (own[0] + own[1]) / 2)
    assert states[1]["order"].tolist() == [True, False]
    assert 2 * 96 * 4 < sent[0] < 2000


def rearranged_buffers():
    model, is_second = network(), bool(torch.distributed.get_rank())
    model.register_buffer("swapped", torch.tensor([1.0, 3.0]))
    model.register_buffer("signs", torch.ones(4, dtype=torch.float64))
    handle = le.compress_updates(model, sgd(model.parameters()), measure_link=False)
    if is_second:
        model.swapped.copy_(model.swapped.flip(0))
        model.signs.neg_()
    handle.synchronize()
    handle.close()
    return model.swapped.tolist(), model.signs.tolist()


def test_buffers_that_differ_only_in_order_or_signs_are_averaged(ranks):
    assert ranks(2).run(rearranged_buffers) == [([2, 2], [0, 0, 0, 0])] * 2


def run_and_save(build, saved=None, steps=range(11), **settings):
    model, optimizer, handle = start(build, network(norm=True), sync_every=3, **settings)
    parts = {"updates": handle, "model": model, "optimizer": optimizer}
    for name, state in torch.load(io.BytesIO(saved)).items() if saved else ():
        parts[name].load_state_dict(state)
    for step in steps:
        take_step(model, optimizer, step)
        if step == 4:
            torch.save(
                {name: each.state_dict() for name, each in parts.items()}, file := io.BytesIO()
            )
            saved = file.getvalue()
    handle.synchronize()
    return saved, model.state_dict(), handle.state_dict()


@pytest.mark.parametrize(
    ("world_size", "build", "settings"),
    [
        (2, adamw, {}),
        (3, sgd, {"outer_momentum": 0.5, "threshold": le.AdaptiveThreshold(0.01)}),
        (2, ScheduleFree, {"encoding": "sign"}),
    ],
)
def test_it_resumes_bit_for_bit(ranks, world_size, build, settings):
    saved, weights, state = ranks(world_size).run(run_and_save, build, **settings)[0]
    for _, resumed, theirs in ranks(world_size).run(
        run_and_save, build, saved, range(5, 11), **settings
    ):
        assert_close(resumed, weights, atol=0, rtol=0)
        (ours,), (theirs,) = state["optimizers"], theirs["optimizers"]
        assert_close(theirs["residual"], ours["residual"], atol=0, rtol=0)


def test_another_number_of_ranks_has_as_much_waiting(ranks):
    saved = ranks(2).run(run_and_save, adamw)[0][0]
    (before,) = torch.load(io.BytesIO(saved))["updates"]["optimizers"]
    (after,) = ranks(3).run(run_and_save, adamw, saved, ())[2][2]["optimizers"]
    assert after["outer_lr"] > before["outer_lr"]
    for name, residual in before["residual"].items():
        assert_close(after["residual"][name] * after["outer_lr"], residual * before["outer_lr"])


def load_damaged():
    model, optimizer, handle = start()
    take_step(model, optimizer, 0)
    state, messages = handle.state_dict(), []
    for damage in (
        lambda loop: loop["residual"].pop("0.bias"),
        lambda loop: loop["residual"].update({"0.bias": torch.ones(2)}),
        lambda loop: loop.pop("thresholds"),
    ):
        damage((damaged := copy.deepcopy(state))["optimizers"][0])
        with pytest.raises(ValueError, match="cannot be loaded") as refusal:
            handle.load_state_dict(damaged)
        messages.append(str(refusal.value))
    with pytest.raises(ValueError, match="saved for 2 optimizers"):
        handle.load_state_dict(state | {"optimizers": state["optimizers"] * 2})
    after = handle.state_dict()
    assert_close(after["optimizers"][0]["residual"], state["optimizers"][0]["residual"])
    return messages


def test_a_damaged_state_is_refused_by_name_and_changes_nothing(ranks):
    names = "'0.bias'] is missing", "shape (96,)", "'thresholds'] is missing"
    for name, message in zip(names, ranks(2).run(load_damaged)[0], strict=True):
        assert name in message


def roll_back(changed):
    model, optimizer, handle = start(sync_every=4)
    earlier = copy.deepcopy(model.state_dict())
    for step in range(6):
        take_step(model, optimizer, step)
    if changed is not None:
        own = copy.deepcopy(model.state_dict())
        model.load_state_dict(earlier)
        model.load_state_dict(earlier if changed else own)
    optimizer.zero_grad()
    optimizer.step()
    with handle.shared_weights():
        return flat(model)


def test_loaded_weights_are_no_update(ranks):
    assert_all_equal([flat(network()), *ranks(2).run(roll_back, True)])
    assert_all_equal(ranks(2).run(roll_back, None) + ranks(2).run(roll_back, False))


def load_one_layer(steps):
    model, optimizer, handle = start(sync_every=4)
    for step in range(steps):
        take_step(model, optimizer, step)
    model.module[0].load_state_dict(network()[0].state_dict())
    handle.synchronize()
    return model.module


@pytest.mark.parametrize(("world_size", "steps"), [(2, 4), (2, 7), (3, 4), (3, 5)])
def test_nothing_lands_on_a_layer_that_was_loaded(ranks, world_size, steps):
    models = ranks(world_size).run(load_one_layer, steps)
    assert_all_equal([flat(network()[0]), *(flat(model[0]) for model in models)])
    assert not torch.equal(flat(models[0][3]), flat(network()[3]))


def step_with_two_owners():
    model = network()
    optimizers = [adamw(model.parameters()), sgd(model[0].parameters())]
    handle = le.compress_updates(model, optimizers, sync_every=2)
    for step in range(5):
        for optimizer in reversed(optimizers):
            take_step(model, optimizer, step)
    with handle.shared_weights():
        return flat(model)


def test_a_weight_may_belong_to_two_optimizers(ranks):
    assert_all_equal(ranks(2).run(step_with_two_owners))


def save_alone():
    model, optimizer, handle = start()
    take_step(model, optimizer, 0)
    with handle.shared_weights():
        (state,) = handle.state_dict(synchronize=False)["optimizers"]
    return state["residual"]["3.bias"], (network()[3].bias - model.module[3].bias).detach()


def test_a_rank_that_saves_alone_keeps_its_own_share(ranks):
    saved, own = ranks(2).run(save_alone)[0]
    assert_close(saved, own / 2)


def thaw(model, optimizer, step, rank=None):
    if step == 0:
        model[0].requires_grad_(False)
    if step == 5:
        model[0].requires_grad_(True)
    take_step(model, optimizer, step, rank)


def thaw_later():
    model = network()
    model[0].requires_grad_(False)
    optimizer = adamw(model.parameters())
    handle = le.compress_updates(model, optimizer, sync_every=3, **PLAIN_AVERAGING)
    for step in range(9):
        thaw(model, optimizer, step)
        if step == 2:
            frozen_bytes = handle.sent_bytes
    return flat(model), frozen_bytes


def test_frozen_weights_cost_nothing_until_they_thaw(ranks):
    weights, frozen_bytes = ranks(2).run(thaw_later)[0]
    assert_close(weights, local_sgd(2, 9, 3, step=thaw))
    assert frozen_bytes < 3000


def unusual_parameters():
    """One dense step of SGD is dense DDP's."""
    torch.manual_seed(0)
    model = nn.Module()
    model.embedding, model.head = nn.Embedding(9, 4), nn.Linear(4, 9)
    model.head.weight = model.embedding.weight
    model.convolution = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
    model.phase = nn.Parameter(torch.randn(7, dtype=torch.complex64))
    model.double_ = nn.Parameter(torch.randn((), dtype=torch.float64))
    model.half_ = nn.Parameter(torch.randn(6).bfloat16())
    model.empty = nn.Parameter(torch.zeros(0))
    expected = [each.detach().clone() for each in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    handle = le.compress_updates(model, optimizer, sync_every=1, **PLAIN_AVERAGING)
    torch.manual_seed(dist.get_rank())
    for weight, goal in zip(model.parameters(), expected, strict=True):
        weight.grad = torch.randn_like(weight)
        dist.all_reduce(total := weight.grad.clone(memory_format=torch.contiguous_format))
        goal -= total / dist.get_world_size()
    optimizer.step()
    with handle.shared_weights():
        assert_close(model.phase.detach(), expected[0])
    handle.synchronize()
    for weight, goal in zip(model.parameters(), expected, strict=True):
        assert_close(weight.detach(), goal, atol=0.03 if goal.itemsize == 2 else 1e-6, rtol=0)
    return model.convolution.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("world_size", [2, 3])
def test_tied_permuted_complex_and_half_parameters(ranks, world_size):
    assert all(ranks(world_size).run(unusual_parameters))


def under_fabric():
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model = network()
    model, optimizer = fabric.setup(model, adamw(model.parameters()))
    handle = le.compress_updates(model, optimizer, sync_every=4, **PLAIN_AVERAGING)
    for step in range(10):
        optimizer.zero_grad()
        fabric.backward(loss_of(model, batch(step)))
        optimizer.step()
    handle.synchronize()
    return flat(model)


def test_under_fabric(ranks):
    assert_close(ranks(2).run(under_fabric)[1], local_sgd(2, 10, 4))


def in_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    model, optimizer, handle = start(ddp={"process_group": group}, sync_every=4, **PLAIN_AVERAGING)
    for step in range(10):
        take_step(model, optimizer, step, group.rank())
    handle.state_dict()
    return flat(model)


def test_the_group_need_not_be_the_world(ranks):
    assert_close(ranks(3).run(in_a_subgroup)[2], local_sgd(2, 10, 4))
    ranks(3).close()  # the ranks now disagree on how many groups there have been


def after_closing():
    model, optimizer, handle = start()
    take_step(model, optimizer, 0)
    handle.synchronize()
    handle.close()
    optimizer.zero_grad()
    loss_of(model, batch(1)).backward()
    return model.module[0].weight.grad


def test_ddp_reduces_again_after_closing(ranks):
    assert_all_equal(ranks(2).run(after_closing))


def on_the_simulated_device():
    device = torch.device("simulated")
    model = network(norm=True).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, foreach=False)
    handle = le.compress_updates(
        model, optimizer, sync_every=2, outer_momentum=0.3, encoding="sign"
    )
    for step in range(5):
        optimizer.zero_grad()
        loss_of(model, [each.to(device) for each in batch(step)]).backward()
        optimizer.step()
    handle.load_state_dict(handle.state_dict())
    return flat(model).cpu()


@pytest.mark.slow
def test_no_devices_are_mixed(simulated):
    weights = simulated(3).run(on_the_simulated_device)
    assert_all_equal(weights)
    assert not torch.equal(weights[0], flat(network(norm=True)))


def test_a_single_process_trains_as_without_it():
    model, plain = network(), network()
    optimizer, theirs = adamw(model.parameters()), adamw(plain.parameters())
    with pytest.warns(UserWarning, match="nothing to do"):
        handle = le.compress_updates(model, optimizer)
    for step in range(9):
        take_step(model, optimizer, step, 0)
        take_step(plain, theirs, step, 0)
    handle.load_state_dict(handle.state_dict())
    assert torch.equal(flat(model), flat(plain))
