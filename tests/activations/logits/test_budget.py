"""Chunked logits as a choice of the planner, beside the other pieces, against plain training."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from tests.activations.models import Block, Task, fit
from tests.activations.planner.profiled import run_peak
from tests.sharded.models import SHARDS, mesh_of, sharded_trainer, weights_of
from tests.trainers import loader

MIB, CLASSES, WIDTH = 2**20, 8000, 16


class Language(nn.Module):
    def __init__(self, depth=2, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(CLASSES, WIDTH)
        self.blocks = nn.Sequential(*(Block(width=WIDTH) for _ in range(depth)))
        self.last = nn.Linear(WIDTH, CLASSES, bias=False)
        if tied:
            self.last.weight = self.table.weight

    def forward(self, ids):
        return self.last(self.blocks(self.table(ids))).float()


def shifted(logits, ids):
    labels = ids.masked_fill(ids % 3 == 0, -100)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def preference(logits, ids):
    picked = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]
    return -F.logsigmoid(torch.sub(*picked.mean(1).chunk(2))).mean()


class Predicting(Task):
    def __init__(self, loss=shifted, **options):
        super().__init__(Language(**options))
        self.of_logits = loss

    def loss(self, batch):
        return self.of_logits(self.net(batch), batch)


def tokens(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(CLASSES, shape, generator=generator) for shape in shapes]


def lasting(task):
    """The optimizer's momentum."""
    return sum(each.nbytes for each in task.parameters() if each.requires_grad)


def train(task, batches, budget, pieces=list, plain_pieces=None, tolerance=1e-6, **settings):
    """The plan and the peak, of a run that ends with the weights of one without a budget."""
    plain, callback = copy.deepcopy(task), le.ActivationCheckpointing(memory_budget=budget)
    start = weights_of(task)
    fit(plain, batches, *(plain_pieces or pieces)(), **settings)
    peak = run_peak(task, batches, callback, *pieces(), **settings) - lasting(task)
    torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)
    assert (weights_of(task) - weights_of(plain)).norm() < 0.01 * (weights_of(plain) - start).norm()
    return callback.plan, peak


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"depth": 0}])
def test_one_long_sequence_trains_in_a_sixth_of_its_memory(options):
    task, batches = Predicting(**options), tokens((1, 1024), (1, 1024))
    plain = peak_bytes(lambda: copy.deepcopy(task).loss(batches[0]).backward())
    plan, peak = train(task, batches, "16MiB")
    assert (plan.chunks_logits, plan.checkpointed_modules) == (True, [])
    assert peak <= 16 * MIB < plain / 5
    assert plan.measured_peak == pytest.approx(peak, rel=0.03)
    assert plan.unwrapped_peak == pytest.approx(plain, rel=0.03)
    assert "in chunks" in str(plan)


class Adapted(nn.Module):
    """A frozen layer with LoRA."""

    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features, False)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


@pytest.mark.slow
def test_a_frozen_model_with_adapters_in_its_blocks_and_its_head():
    net = (task := Predicting()).net.requires_grad_(False)
    net.last = Adapted(net.last)
    for block in net.blocks:
        block.layers[0] = Adapted(block.layers[0])
    plan, peak = train(task, tokens((1, 1024), (1, 1024)), "24MiB")
    assert plan.chunks_logits
    assert peak <= 24 * MIB < plan.unwrapped_peak / 3


@pytest.mark.slow
def test_logits_that_fit_stay_whole_until_a_batch_is_too_long():
    assert not train(Predicting(), tokens((1, 200)), "1GB", tolerance=0)[0].chunks_logits
    plan, peak = train(Predicting(), tokens(*[(1, 30 * n) for n in range(1, 20)]), "30MiB")
    assert plan.chunks_logits
    assert peak <= 1.03 * 30 * MIB


def with_median(logits, ids):
    return shifted(logits, ids) + 0 * logits.detach().median()


def retaining(logits, ids):
    loss = shifted(logits, ids)
    logits.retain_grad()
    return loss


@pytest.mark.parametrize(
    ("loss", "cause"), [(with_median, "`median`"), (retaining, "their gradient")]
)
def test_the_planner_knows_what_logits_cost_that_must_be_built(loss, cause):
    plan, _ = train(task := Predicting(loss), batches := tokens((1, 256)), "1GB", tolerance=0)
    task.zero_grad()
    plain = peak_bytes(lambda: task.loss(batches[0]).backward())
    assert plan.predicted_peak == pytest.approx(plain, rel=0.03)
    with pytest.raises(ValueError, match=f"in chunks, which they cannot while .*{cause}") as error:
        train(task, batches, "16MiB")
    assert "`modules`" not in str(error.value)
    assert "micro_batch_size" not in str(error.value)


def test_logits_that_one_step_builds_or_returns_are_right():
    class Keeping(Predicting):
        def training_step(self, batch, batch_idx):
            loss = (with_median if batch_idx == 1 else shifted)(logits := self.net(batch), batch)
            return {"loss": loss, "logits": logits.detach()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.sums += outputs["logits"].cumsum(1)[0, -1, :9] / 1e3

    (task := Keeping()).register_buffer("sums", torch.zeros(9))
    assert train(task, tokens(*[(1, 256)] * 3), "16MiB")[0].chunks_logits


@pytest.mark.sweep
@pytest.mark.parametrize("weight", ["auto", None, "tokens"])
@pytest.mark.parametrize("size", [None, 2])
def test_a_window_weighs_batches_as_it_does_without_chunks(size, weight):
    plan, peak = train(
        Predicting(),
        tokens((4, 150), (3, 90), (2, 200), (4, 30)),
        "16MiB",
        lambda: [le.GradientAccumulator(2, weight=weight, micro_batch_size=size)],
        lambda: [le.GradientAccumulator(2, weight=weight)],
    )
    assert plan.chunks_logits
    assert peak <= 16 * MIB


class Scoring(Predicting):
    def forward(self, ids):
        return self.net(ids).log_softmax(-1).gather(2, ids[..., None]).mean((1, 2))

    def loss(self, batch):
        return -F.logsigmoid(torch.sub(*self(batch).chunk(2))).mean()


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, "auto"])
@pytest.mark.parametrize("make", [lambda: Predicting(preference), Scoring, Predicting])
def test_split_batches_of_long_sequences(make, size):
    pieces = lambda: [le.GradientAccumulator(micro_batch_size=size)]  # noqa: E731
    plan, peak = train(make(), tokens((4, 300), (4, 300)), "16MiB", pieces, list)
    assert plan.chunks_logits
    assert peak <= 1.03 * 16 * MIB


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_loss_scaling(precision, device):
    def run(*callbacks):
        plugin = le.LossScalingPrecision(precision)
        fit(
            task := Predicting(),
            tokens(*[(1, 256)] * 2),
            *callbacks,
            plugins=plugin,
            accelerator=device,
        )
        return weights_of(task).cpu() - weights_of(Predicting())

    own, true = run(callback := le.ActivationCheckpointing(memory_budget="12MiB")), run()
    assert callback.plan.chunks_logits
    assert (own - true).norm() < 0.01 * true.norm()


def test_a_plain_loop():
    plain, (ids,) = Language(), tokens((1, 512))
    model = copy.deepcopy(plain)

    def step(net=model):
        return shifted(net.last(net.blocks(net.table(ids))), ids)

    handle = le.checkpoint_modules(model, memory_budget="12MiB", step=step)
    assert peak_bytes(lambda: step().backward()) <= 12 * MIB
    step(plain).backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, plain)))
    assert type(pickle.loads(pickle.dumps(model))(ids)) is torch.Tensor
    handle.remove()
    assert type(model(ids)) is torch.Tensor
    assert not any(each._forward_hooks for each in model.modules())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own
@pytest.mark.parametrize("what", ["blocks", "loss", "net"])
def test_under_the_compiler_it_works_or_steps_aside(what, recwarn):
    torch.compiler.reset()
    task, batches = Predicting(), tokens(*[(1, 256)] * 3)
    fit(plain := copy.deepcopy(task), batches)
    if what == "loss":
        task.of_logits = torch.compile(shifted, backend="aot_eager")
    else:
        (task.net if what == "net" else task.net.blocks).compile(backend="aot_eager")
    fit(task, batches, callback := le.ActivationCheckpointing(memory_budget="16MiB"))
    torch.testing.assert_close(task.state_dict(), plain.state_dict())
    assert callback.plan.chunks_logits == (what != "net")
    assert any("head is compiled" in str(each.message) for each in recwarn) == (what == "net")


def under_ddp(finds_unused):
    batches = tokens(*[(1, 30 + 300 * dist.get_rank())] * 2, seed=dist.get_rank())
    ddp = {"find_unused_parameters": finds_unused}
    return train(Predicting(tied=True), batches, "16MiB", ddp=ddp)[0].chunks_logits


@pytest.mark.parametrize("finds_unused", [False, True])
@pytest.mark.slow
def test_ranks_choose_for_themselves_under_ddp(ranks, finds_unused):
    assert ranks(2).run(under_ddp, finds_unused) == [False, True]


class ShardedLanguage(Predicting):
    def configure_model(self):
        net, options = self.net, {"mesh": mesh_of(SHARDS), "reshard_after_forward": True}
        for unit in (*net.blocks, *[net.last] * self.has_own_unit, net):
            fully_shard(unit, **options)


def under_fsdp(has_own_unit, size):
    batches = tokens(*[(2, 15 + 300 * dist.get_rank())] * 2, seed=dist.get_rank())

    def run(*callbacks):
        (task := ShardedLanguage()).has_own_unit = has_own_unit
        accumulator = le.GradientAccumulator(micro_batch_size=size)
        sharded_trainer(callbacks=[accumulator, *callbacks]).fit(task, loader(batches))
        return weights_of(task)

    callback = le.ActivationCheckpointing(memory_budget="16MiB")
    torch.testing.assert_close(run(callback), run(), rtol=0, atol=1e-6)
    return callback.plan.chunks_logits


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")  # whose linear layer returns a view
@pytest.mark.parametrize(("has_own_unit", "size"), [(True, None), (False, None), (True, 1)])
@pytest.mark.slow
def test_and_under_fsdp2(ranks, has_own_unit, size):
    assert ranks(2).run(under_fsdp, has_own_unit, size) == [False, True]
