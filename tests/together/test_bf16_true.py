"""Each callback under ``Trainer(precision="bf16-true")``, against float64 or stock Lightning."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from examples.language_model import Transformer
from tests.precision.models import assert_near, gradients, weights
from tests.sharded import models as sharded
from tests.sharded import windows
from tests.stack import SaveAfterBatch
from tests.trainers import loader, make_trainer


class Task(L.LightningModule):
    """``seen`` has each step's gradient. Its weights are the same in any precision."""

    def __init__(self, make, loss, optimizer=torch.optim.SGD, lr=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss_of, self.seen = make().bfloat16().float(), loss, []
        self.make_optimizer = lambda parameters: optimizer(parameters, lr=lr)

    def training_step(self, batch):
        self.rows = len(batch[0])
        return self.loss_of(self.net, batch)

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(gradients(self).double())

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def fit(task, data, *callbacks, ckpt_path=None, **settings):
    settings = settings if "plugins" in settings else {"precision": "bf16-true"} | settings
    trainer = make_trainer(callbacks=list(callbacks), **settings)
    trainer.fit(task, loader(data), ckpt_path=ckpt_path)
    assert weights(task).dtype == torch.bfloat16
    return task


def true_gradient(task, data):
    """Of the big batch, in float64."""
    net = copy.deepcopy(task.net).double()
    net.zero_grad()
    columns = (torch.cat(each) for each in zip(*data, strict=True))
    task.loss_of(net, [x.double() if x.is_floating_point() else x for x in columns]).backward()
    return gradients(net)


def language_model():
    return Transformer(width=32, depth=3, context=64)


def entropy(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, 1), batch[1].flatten())


def texts(*sizes, seed=0):
    """With more labels than bfloat16 can count."""
    generator = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(32, (size, 64), generator=generator) for size in sizes]
    ends = [torch.randint(8, 64, (size, 1), generator=generator) for size in sizes]
    pairs = zip(tokens, ends, strict=True)
    return [(x, (x + 1).masked_fill(torch.arange(64) > end, -100)) for x, end in pairs]


@pytest.mark.sweep
@pytest.mark.parametrize("size", [None, 9])
def test_a_window_has_the_big_batchs_gradient(size):
    data, accumulator = texts(1, 24, 3), le.GradientAccumulator(3, micro_batch_size=size)
    task = fit(Task(language_model, entropy), [*data, data[1]], accumulator)
    assert_near(task.seen[0], true_gradient(task, data), 0.02)
    assert task.rows == (8 if size else 24)  # rounding has raised no false alarm


def convolutions():
    layers = nn.Conv1d(64, 64, 3, padding=1), nn.GroupNorm(2, 64), nn.Linear(16, 64)
    return nn.Sequential(nn.Embedding(32, 16), *layers)


@pytest.mark.parametrize("factor", [0, 1e-3])
@pytest.mark.parametrize(
    "make", [convolutions, pytest.param(language_model, marks=pytest.mark.slow)]
)
def test_the_check_sees_a_faint_term_through_bfloat16_weights(make, factor):
    def loss(net, batch):
        return entropy(net, batch) + factor * net(batch[0]).var(0, correction=0).mean()

    task = fit(Task(make, loss), texts(8), le.GradientAccumulator(micro_batch_size=4))
    assert task.rows == (8 if factor else 4)


def linear():
    return nn.Linear(4, 4)


def squares(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


def root(net, batch):
    return squares(net, batch).sqrt() + net(batch[0]).float().var()


def alike(*sizes, seed=0):
    """The samples' gradients agree, so a bfloat16 sum of them stops growing."""
    generator = torch.Generator().manual_seed(seed)
    inputs = [(1 + 0.1 * torch.randn(n, 4, generator=generator)).bfloat16() for n in sizes]
    return [(x, x + 8) for x in inputs]


def test_a_long_window_loses_nothing_to_rounding():
    data = alike(*[1] * 100, *[3] * 400)  # which also changes the divisor on the way
    stock = fit(Task(linear, squares), data[100:], accumulate_grad_batches=400)
    with pytest.raises(AssertionError):
        assert_near(stock.seen[0], true_gradient(stock, data[100:]), 0.05)
    task = fit(Task(linear, squares), data, le.GradientAccumulator(500))
    assert_near(task.seen[0], true_gradient(task, data))


@pytest.mark.parametrize("loss", [squares, root])
def test_many_parts_lose_nothing_to_rounding(loss):
    task = fit(Task(linear, loss), data := alike(500), le.GradientAccumulator(micro_batch_size=1))
    assert_near(task.seen[0], true_gradient(task, data))
    assert task.rows == (1 if loss is squares else 500)


def resume_a_long_window(folder):
    both = [alike(*[1 + rank] * 80, seed=rank) for rank in range(2)]
    data, path = both[dist.get_rank()], folder / "saved.ckpt"
    whole = fit(Task(linear, squares), data, le.GradientAccumulator(80), SaveAfterBatch(path, 49))
    assert_near(whole.seen[0], true_gradient(whole, both[0] + both[1]))
    data = data[50:] + data[:50]  # Lightning starts a plain loader over
    rest = fit(Task(linear, squares), data, le.GradientAccumulator(80), ckpt_path=path)
    assert rest.seen[0].equal(whole.seen[0])


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_a_long_window_resumes_on_ranks(ranks, tmp_path):
    ranks(2).run(resume_a_long_window, tmp_path)


def under_fsdp(shape, weight, size):
    data = [sharded.batch_of(0, rank, samples=150) for rank in range(2)]
    task, seen = sharded.Sharded(shape, lr=0), []
    task.on_before_optimizer_step = lambda _: seen.append(sharded.gradients_of(task.network))
    accumulator = le.GradientAccumulator(weight=weight, micro_batch_size=size)
    plugin = le.LossScalingPrecision("bf16-true")
    windows.fit(task, [data[dist.get_rank()]], accumulator, plugins=plugin)
    arithmetic = {"weight": "tokens" if weight else None}
    true = windows.big_gradient(data, sharded.Network().bfloat16().double(), **arithmetic)
    assert_near(*(sharded.vector_of(each.values()).double() for each in (seen[0], true)), 0.02)
    assert (plugin.total_steps, plugin.skipped_steps) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "size"), [(None, 75), ("auto", 4)])
def test_parts_of_a_sharded_model(ranks, weight, size):
    sharded.run(ranks, sharded.SHARDS, under_fsdp, weight, size)


class Noisy(nn.Module):
    """It makes a tensor of the default dtype, which is bfloat16 only in the forward pass."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x + torch.linspace(0, 1, 4)).tanh()


@pytest.mark.parametrize("piece", ["recomputation", "parts"])
def test_a_second_forward_pass_has_the_default_dtype_of_the_first(piece):
    def task():
        return Task(lambda: nn.Sequential(Noisy(), Noisy()), root)

    is_split = piece == "parts"
    callback = (
        le.GradientAccumulator(micro_batch_size=4) if is_split else le.ActivationCheckpointing()
    )
    assert_near((ours := fit(task(), alike(8), callback)).seen[0], fit(task(), alike(8)).seen[0])
    assert ours.rows == 8


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 16])
def test_a_budget_holds_and_the_gradient_stays(size):
    data, stock, ours = texts(32, 32), Task(language_model, entropy), Task(language_model, entropy)
    budget = int(peak_bytes(lambda: fit(stock, data)) * (0.25 if size else 0.5))
    callbacks = [le.ActivationCheckpointing(memory_budget=budget)]
    callbacks += [le.GradientAccumulator(micro_batch_size=size)] if size else []
    ours.bfloat16().on_before_optimizer_step = lambda _: None
    assert 0.5 * budget < peak_bytes(lambda: fit(ours, data, *callbacks)) <= 1.03 * budget
    assert_near(gradients(ours).double(), stock.seen[-1], 0.02)


def compress_one_gradient(level):
    """The weights stand still, so all that was held back must arrive in later steps."""
    both = [texts(2, seed=rank) for rank in range(2)]
    compression = le.GradientCompression(level=level, measure_link=False, **SPARSE.get(level, {}))
    task = fit(Task(language_model, entropy), both[dist.get_rank()] * 40, compression)
    true = sum(true_gradient(task, each) for each in both) / 2
    assert_near(sum(task.seen) / len(task.seen), true, 0.05 if level == "sparse" else 0.02)
    assert ((task.seen[0] - true).norm() > 0.03 * true.norm()) == (level != "dense")
    return task.seen[-1]


SPARSE = {"sparse": {"threshold": 1e-3}}


@pytest.mark.slow
@pytest.mark.parametrize("level", ["sparse", "quantized", "dense"])
def test_compressed_gradients_add_up_to_the_true_ones(ranks, level):
    assert torch.equal(*ranks(2).run(compress_one_gradient, level))


def train_on_ranks(name, settings):
    """What the held-out loss has lost, in bfloat16 and in float32."""
    data, (held_out,) = texts(*[2] * 48, seed=dist.get_rank()), texts(16, seed=9)
    gains, tasks = [], [Task(language_model, entropy, torch.optim.AdamW, 1e-2) for _ in range(2)]
    for task, precision in zip(tasks, ["bf16-true", "32-true"], strict=True):
        before, callback = entropy(task.net, held_out), getattr(le, name)(**settings)
        make_trainer(callbacks=[callback], precision=precision).fit(task, loader(data))
        gains.append((before - entropy(task.net.float(), held_out)).item())
    # Update compression takes a lower outer rate for bfloat16 weights.
    assert gains[0] > (0.8 if name == "UpdateCompression" else 0.9) * gains[1] > 2, gains
    return weights(tasks[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GradientCompression", {}),
        ("GradientCompression", {"level": "auto"}),
        ("UpdateCompression", {"sync_every": 4}),
    ],
)
def test_compression_trains_as_it_does_in_float32(ranks, name, settings):
    assert torch.equal(*ranks(2).run(train_on_ranks, name, settings))


def push(net, batch):
    return (net.weight * batch[0]).sum()


def unit_weights():
    layer = nn.Linear(64, 8, bias=False)
    nn.init.constant_(layer.weight, 1.5)
    return layer


def average_updates():
    """Each rank moves the weights by whole steps of bfloat16, so plain averaging rounds nothing."""
    settings = {"outer_lr": 1.0, "momentum": "keep", "overlap": False, "encoding": "float32"}
    compression = le.UpdateCompression(0.0, sync_every=2, **settings)
    data = [(torch.full((8, 64), 1.0 + 2 * dist.get_rank()),)] * 16
    return weights(fit(Task(unit_weights, push, lr=2**-7), data, compression)).unique().tolist()


def test_updates_are_averaged(ranks):
    assert ranks(2).run(average_updates) == [[1.5 - 16 * 2 * 2**-7]] * 2
