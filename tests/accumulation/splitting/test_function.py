"""``accumulate`` with a ``micro_batch_size``, against whole batches and plain backward passes."""

import copy
import gc
import io
import weakref
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import LossScaler, LossScalingPrecision, accumulate
from lightning_efficient.accumulation.splitting.cutting import CannotSplit
from tests.accumulation.splitting.steps import Rows, batches, contrast, encoder, entropy, info_nce
from tests.accumulation.splitting.test_losses import ADDING_UP, MIXING, spread
from tests.precision.models import assert_near, gradients
from tests.sharded import models as sharded
from tests.sharded import windows
from tests.trainers import MemoryLogger, loader, make_trainer

LOSSES = ADDING_UP | MIXING


class Holder:
    """The losses call ``model.net``."""

    def __init__(self, net):
        self.net = net


def network(*middle):
    torch.manual_seed(0)
    Rows.most = 0
    return encoder(*middle)


def by_samples(net, loss, window):
    """The loss and the gradient of the batches' mean, by plain backward passes."""
    net, total = copy.deepcopy(net), sum(len(batch["y"]) for batch in window)
    net.zero_grad()
    value = sum(loss(Holder(net), batch) * len(batch["y"]) / total for batch in window)
    value.backward()
    Rows.most = 0
    return value.detach(), gradients(net)


def run(model, loss, window, size, **settings):
    settings = {"weight": "samples", "micro_batch_size": size} | settings
    value = accumulate(model, window, partial(loss, Holder(model)), **settings)
    return value, gradients(model)


@pytest.mark.parametrize("name", ["mean", "sum", "items in the batch", "InfoNCE", "RMSE"])
def test_any_loss_adds_to_earlier_gradients(name):
    net, window = network(), batches(12, 3, 40)
    value, gradient = by_samples(net, LOSSES[name], window)
    for calls in 1, 2:
        torch.testing.assert_close(run(net, LOSSES[name], window, 4), (value, calls * gradient))
    assert Rows.most == 4


class Calls:
    """No rehearsal rewinds it."""

    __slots__ = ()
    rows = []


def test_a_loss_that_is_defined_anew_is_checked_once_and_uses_its_new_closures():
    net, (batch,) = network(), batches(8)
    for step in range(1, 5):
        Calls.rows.clear()
        net.zero_grad()

        def loss(part, step=step):
            Calls.rows.append(len(part["y"]))
            return step * entropy(Holder(net), part)

        def split(whole, size, step=step):
            cuts = range(0, len(whole["y"]), size := min(size, step + 1))
            return [{k: whole[k][at : at + size] for k in ("x", "y")} for at in cuts]

        accumulate(net, [batch], loss, micro_batch_size=4, split=split)
        torch.testing.assert_close(gradients(net), step * by_samples(net, entropy, [batch])[1])
        assert (Calls.rows == {1: [2] * 4, 2: [3, 3, 2]}.get(step, [4, 4])) == (step > 1)


def test_losses_that_share_one_function():
    net, window = network(), batches(8, 6)
    for name in ["mean", "items in the batch", "InfoNCE"] * 2:
        net.zero_grad()
        actual = run(net, lambda *args, name=name: LOSSES[name](*args), window, 4)
        torch.testing.assert_close(actual, by_samples(net, LOSSES[name], window))


def test_a_model_stays_free_to_copy_to_save_and_to_die():
    net = nn.Sequential(network())
    run(net, info_nce, batches(8), 4)
    torch.save(net, saved := io.BytesIO())
    assert b"lightning_efficient.accumulation" not in saved.getvalue()
    for other in copy.deepcopy(net), torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
        other.zero_grad()
        torch.testing.assert_close(run(other, info_nce, batches(8), 4)[1], gradients(net))
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.centre = nn.Parameter(torch.tensor(2.0).double()), 0.0

    def forward(self, scores, labels):
        loss = F.cross_entropy(self.gain * scores - self.centre, labels)
        self.centre = 0.5 * self.centre + scores.detach().mean(0)
        return loss


@pytest.mark.parametrize("has_state", [False, True])
def test_what_the_loss_holds_outside_the_model(has_state):
    def results(size):
        net, criterion, labels = network(), Centring(), []
        criterion.gain.grad = torch.ones(()).double()

        def loss(batch):
            labels.extend(batch["y"].tolist())
            criterion.centre *= has_state
            return criterion(net(batch["x"]), batch["y"])

        accumulate(net, batches(5, 30, 8), loss, micro_batch_size=size)
        return gradients(net), criterion.gain.grad, labels

    torch.testing.assert_close(results(4), results(None))


def test_what_cannot_be_exact_is_refused_unless_that_is_allowed():
    net, (batch,) = network(*(nn.BatchNorm1d(32) for _ in range(4))), batches(8)
    with pytest.raises(CannotSplit, match=r"BatchNorm1d, mixes.*exact=False"):
        run(net, entropy, [batch], 4)
    assert all(each.grad is None for each in net.parameters())
    halves = [{k: batch[k][rows] for k in ("x", "y")} for rows in (slice(4), slice(4, 8))]
    expected = by_samples(net, entropy, halves)
    torch.testing.assert_close(run(net, entropy, [batch], 4, exact=False), expected)
    with pytest.raises(ValueError, match="`split` is used only"):
        run(net, entropy, [batch], None, split=print)


def fits_five(module, inputs):
    if torch.is_grad_enabled() and len(inputs[0]) > 5:
        Calls.rows.append(len(inputs[0]))
        raise torch.OutOfMemoryError("Tried to allocate 20.00 MiB.")


@pytest.mark.parametrize("loss", [entropy, info_nce])
def test_auto_keeps_the_size_that_it_has_found(loss):
    net, window = network(), batches(3, 16)
    value, gradient = by_samples(net, loss, window)
    net[2].register_forward_pre_hook(fits_five)
    for calls in 1, 2:
        Calls.rows.clear()
        torch.testing.assert_close(run(net, loss, window, "auto"), (value, calls * gradient))
        assert bool(Calls.rows) == (calls == 1)


def tiny(model, batch):
    """Without a loss scale, its gradients vanish in fp16."""
    return 1e-7 * entropy(model, batch)


@pytest.mark.parametrize("size", [4, "auto"])
@pytest.mark.parametrize("kind", ["GradScaler", "LossScaler"])
def test_parts_are_scaled_from_the_first_step_on(kind, size):
    net, window = network().float(), batches(12, 7, dtype=torch.float32)
    scale, optimizer = 2.0**24, torch.optim.SGD(net.parameters(), lr=0)
    make = (
        partial(LossScaler, net) if kind == "LossScaler" else partial(torch.amp.GradScaler, "cpu")
    )
    scaler, expected = make(init_scale=scale), by_samples(net, tiny, window)[1]
    for step in 1, 2:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            run(net, tiny, window, size, backward=lambda loss: scaler.scale(loss).backward())
        scaler.step(optimizer)
        scaler.update(scale / 2**step)
        assert_near(gradients(net), expected)


@pytest.mark.parametrize("factor", [0.0, 1e-3])
def test_a_faint_term_is_caught_under_the_losss_own_autocast(factor):
    def loss(model, batch):
        Calls.rows.append(len(batch["y"]))
        with torch.autocast("cpu", torch.bfloat16):
            return entropy(model, batch) + factor * spread(model, batch)

    run(network().float(), loss, batches(12, dtype=torch.float32), 4)
    assert Calls.rows[-1] == (12 if factor else 4)


PER_RANK = [(12, 3), (2,)]


def windows_of_ranks(step, dtype=torch.float64):
    return [batches(*sizes, seed=2 * step + at, dtype=dtype) for at, sizes in enumerate(PER_RANK)]


def on_ranks(loss, size, precision, settings):
    """One rank runs four parts, and the other one. A buffer makes DDP broadcast."""
    net, arguments, reductions = network(), {}, []
    net.register_buffer("rank", torch.tensor(dist.get_rank()))
    dtype = torch.float32 if precision else torch.float64
    true = copy.deepcopy(net.to(dtype))
    if precision:
        scaled = partial(L.fabric.plugins.MixedPrecision, "16-mixed", "cpu")
        scaler = torch.amp.GradScaler("cpu", 2.0**24) if precision == "16-mixed" else None
        how = {"plugins": scaled(scaler)} if scaler else {"precision": precision}
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp", **how)
        fabric.launch()
        model, arguments["backward"] = fabric.setup(net), fabric.backward
        ddp = model._forward_module
    else:
        model = ddp = DistributedDataParallel(net, **settings)
    if size == "auto":
        net[2].register_forward_pre_hook(fits_five)

    def count(_, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(None, bucket)

    ddp.register_comm_hook(None, count)
    for step in range(3):
        model.zero_grad(set_to_none=step != 1)
        net.rank += dist.get_rank()
        every = windows_of_ranks(step, dtype)
        expected = by_samples(true, loss, every[0] + every[1])
        actual = run(model, loss, every[dist.get_rank()], size, **arguments)
        if precision:
            assert_near(actual[1] / (scaler.get_scale() if scaler else 1), expected[1], 0.02)
        else:
            torch.testing.assert_close(actual, expected)
        assert (net.rank, reductions) == (0, [0] * (step + 1))
        assert size == "auto" or Rows.most <= size


@pytest.mark.parametrize(
    ("loss", "size", "precision", "settings"),
    [
        (entropy, 4, None, {}),
        (info_nce, 4, None, {"find_unused_parameters": True}),
        (entropy, "auto", None, {"gradient_as_bucket_view": True}),
        (info_nce, 4, "bf16-mixed", {}),
        (tiny, 4, "16-mixed", {}),
    ],
)
def test_ranks_with_different_numbers_of_parts(ranks, loss, size, precision, settings):
    ranks(2).run(on_ranks, loss, size, precision, settings)


def gathered(model, batch):
    return contrast(*(torch.cat(all_gather(model.net(batch[key]))) for key in ("x", "other")))


def gather_on_ranks():
    ddp, both = DistributedDataParallel(net := network()), batches(8, 8)
    whole = {key: torch.cat([each[key] for each in both]) for key in ("x", "other", "y")}
    expected = by_samples(net, info_nce, [whole])
    for _ in range(2):
        ddp.zero_grad()
        torch.testing.assert_close(run(ddp, gathered, [both[dist.get_rank()]], 3), expected)
    assert Rows.most == 3


@pytest.mark.filterwarnings("ignore:.*all_gather.*deprecated")
def test_a_loss_that_gathers_from_all_ranks(ranks):
    ranks(2).run(gather_on_ranks)


def refuse_on_ranks():
    window = windows_of_ranks(0)[dist.get_rank()]
    ddp = DistributedDataParallel(network(*(nn.BatchNorm1d(32) for _ in range(4))))
    with pytest.raises(CannotSplit, match="Another rank" if dist.get_rank() else "mixes"):
        run(ddp, entropy, window, 4)
    with pytest.raises(ValueError, match="static_graph=True"):
        run(DistributedDataParallel(network(), static_graph=True), entropy, window[:1], 4)
    ddp, other = (DistributedDataParallel(network()) for _ in range(2))
    with pytest.raises(CannotSplit, match="a second DDP wrapper"):
        run(ddp, lambda model, batch: other(model.net(batch["x"])).mean(), window, 4)


def test_all_ranks_refuse_together(ranks):
    ranks(2).run(refuse_on_ranks)


class Manual(L.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.automatic_optimization, self.net, self.loss_of = False, network().float(), loss
        self.seen = []

    def loss(self, batch):
        self.log("rows", float(len(batch["y"])), reduce_fx="sum", sync_dist=True)
        return self.loss_of(self, batch)

    def training_step(self, batch):
        self.zero_grad()
        accumulate(self, [batch], self.loss, weight="samples", micro_batch_size=4)
        self.optimizers().step()
        self.seen.append(gradients(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def in_manual_optimization(loss, plugin):
    both = [[each[0] for each in windows_of_ranks(step, torch.float32)] for step in range(3)]
    expected = [by_samples(network().float(), loss, window)[1] for window in both]
    stock = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2**24))
    plugins = {"ours": LossScalingPrecision(init_scale=2**24), "stock": stock}.get(plugin)
    trainer = make_trainer(plugins=plugins, logger=(logger := MemoryLogger()), log_every_n_steps=1)
    trainer.fit(model := Manual(loss), loader([each[trainer.global_rank] for each in both]))
    for seen, true in zip(model.seen, expected, strict=True):
        assert_near(seen, true, 0.01 if plugin else 1e-5)
    assert Rows.most <= 4
    return list(logger.history.get("rows", {}).values())


@pytest.mark.parametrize(("loss", "plugin"), [(info_nce, None), (tiny, "ours"), (tiny, "stock")])
def test_manual_optimization_logs_each_batch_once(ranks, loss, plugin):
    assert ranks(2).run(in_manual_optimization, loss, plugin)[0] == [12 + 2] * 3


def under_fsdp(shape, setting, is_scaled):
    """The first rank has one batch more, and the scaler is one that nobody has named."""
    net, rank = sharded.shard(sharded.Network(), shape), dist.get_rank()
    window = windows.own(2 if rank else 3)
    true = windows.big_gradient([*windows.everybodys(range(2)), sharded.batch_of(2, 0)])
    factor, settings = 64 if is_scaled else 1, {"reduce_scatter": setting, "micro_batch_size": 2}
    backward = (lambda loss: (factor * loss).backward()) if is_scaled else None

    def loss(batch):
        Calls.rows.append(len(batch["labels"]))
        return net(batch)

    for calls in 1, 2:
        Calls.rows.clear()
        accumulate(net, window, loss, backward=backward, **settings)
        found = {name: each / factor / calls for name, each in sharded.gradients_of(net).items()}
        windows.assert_close(found, true)
        assert max(Calls.rows) == 2
    windows.assert_left_as_found(net)
    net.zero_grad()
    with pytest.warns(UserWarning, match="runs each batch whole"):
        accumulate(net, window, loss, micro_batch_size="auto")
    windows.assert_close(sharded.gradients_of(net), true)
    with pytest.raises(CannotSplit, match="under FSDP2"):
        accumulate(net, window, lambda batch: net(batch).sqrt(), **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "setting", "is_scaled"),
    [(sharded.SHARDS, "micro_batch", True), (sharded.HYBRID, "window", False)],
)
def test_a_sharded_model(ranks, shape, setting, is_scaled):
    sharded.run(ranks, shape, under_fsdp, setting, is_scaled)


SCALED_MEANS = {
    "times samples": lambda y: y.square().mean() * len(y),
    "times entries": lambda y: y.square().mean() * y.numel(),
    "over the length": lambda y: y.square().sum() / y.shape[1],
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SCALED_MEANS)
@pytest.mark.parametrize("shapes", [[(4, 3), (6, 7)], [(5, 3), (5, 7)], [(5, 3), (2, 7), (5, 4)]])
def test_batches_of_other_lengths_weigh_alike_split_and_whole(name, shapes):
    torch.manual_seed(0)
    batches, model = [torch.randn(*shape, 5) for shape in shapes], nn.Linear(5, 5)

    def gradient(size):
        model.zero_grad()
        accumulate(model, batches, lambda x: SCALED_MEANS[name](model(x)), micro_batch_size=size)
        return model.weight.grad

    for size in 1, 2, 3:
        torch.testing.assert_close(gradient(size), gradient(None))
