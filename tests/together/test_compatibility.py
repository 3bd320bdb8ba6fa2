"""The cells of the manual's compatibility table that no piece's own tests cover."""

import warnings
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

import lightning_efficient as le
from tests.compression.updates.models import PLAIN_AVERAGING, ScheduleFree, Signs, flat, local_sgd
from tests.optimizers import MovesFirst, Noisy, TwoPass, Zeroes
from tests.trainers import loader, make_trainer

DENSE = {"threshold": 0, "encoding": "float32"}  # so that no last bit can tip an entry over
OVERFLOW = 2  # the batch, on rank 1


class Blocks(L.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh()) for _ in range(2))
        self.blocks, self.make_optimizer = nn.Sequential(*layers), make_optimizer

    def training_step(self, batch):
        return (self.blocks(batch).float() - batch.flip(1)).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


def sgd_in_zero(parameters):
    with warnings.catch_warnings(action="ignore"):  # of TorchScript's deprecation
        from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.5, momentum=0.5)


def batches_of(rank):
    return list(torch.randn(8, 5, 4, generator=torch.Generator().manual_seed(rank)))


def train(model, *callbacks):
    """Four windows with loss scaling and accumulation, of which one overflows on one rank."""
    rank = dist.get_rank()
    batches = batches_of(rank)
    if rank == 1:
        batches[OVERFLOW] = batches[OVERFLOW] * torch.inf
    precision = le.LossScalingPrecision(init_scale=8)
    callbacks = [le.GradientAccumulator(2, weight="samples"), *callbacks]
    make_trainer(plugins=precision, callbacks=callbacks).fit(model, loader(batches))
    assert precision.total_steps == 4
    assert rank == 0 or precision.skipped_steps == 1
    return flat(model)


def assert_alike(weights, expected):
    start = flat(Blocks(sgd))
    assert (weights - expected).norm() < 0.01 * (expected - start).norm()


def compiled_and_not(kind, settings):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(Blocks(sgd), backend=backend)
    weights = train(compiled, le.ActivationCheckpointing(), kind(**settings))
    assert graphs
    assert_alike(weights, train(Blocks(sgd), kind(**settings)))
    return weights


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # in torch.compile
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(le.GradientCompression, DENSE), (le.UpdateCompression, DENSE | {"sync_every": 2})],
    ids=["gradients", "updates"],
)
def test_a_compiled_module_trains_as_an_uncompiled_one(ranks, kind, settings):
    assert torch.equal(*ranks(2).run(compiled_and_not, kind, settings))


def under_a_budget_and_not(make_optimizer, make_reference):
    activations = le.ActivationCheckpointing(device_memory="1GiB")
    weights = train(Blocks(make_optimizer), activations, le.GradientCompression(**DENSE))
    assert activations.plan.outside_step["Optimizer"] > 0
    assert_alike(weights, train(Blocks(make_reference)))
    return weights


def muon(parameters):
    return torch.optim.Muon(parameters, lr=0.1)


@pytest.mark.parametrize("optimizers", [(sgd_in_zero, sgd), (muon, muon)], ids=["ZeRO", "Muon"])
def test_other_optimizers_train_with_the_pieces_together(ranks, optimizers):
    assert torch.equal(*ranks(2).run(under_a_budget_and_not, *optimizers))


def beside_big_batches(make_optimizer):
    model = Blocks(make_optimizer)
    optimizer = model.configure_optimizers()
    for start in sorted({0, 2, 4, 6} - {OVERFLOW}):
        optimizer.zero_grad()
        window = [each for rank in (0, 1) for each in batches_of(rank)[start : start + 2]]
        model.training_step(torch.cat(window)).backward()
        optimizer.step()
    activations = le.ActivationCheckpointing(device_memory="1GiB")
    assert_alike(train(Blocks(make_optimizer), activations), flat(model))
    assert activations.plan.outside_step["Optimizer"] == flat(model).nbytes


@pytest.mark.parametrize("optimizer", [Signs, ScheduleFree], ids=["Lion", "schedule-free"])
def test_lion_and_schedule_free_take_the_steps_of_the_big_batch(ranks, optimizer):
    ranks(2).run(beside_big_batches, optimizer)


SAM = partial(TwoPass, lr=0.5)
LBFGS = partial(torch.optim.LBFGS, lr=0.1, max_iter=3)
SEVERAL_GRADIENTS = pytest.mark.parametrize("optimizer", [SAM, LBFGS], ids=["SAM", "LBFGS"])


def fit(make_optimizer, *callbacks):
    model, rank = Blocks(make_optimizer), dist.get_rank() if dist.is_initialized() else 0
    make_trainer(callbacks=list(callbacks)).fit(model, loader(batches_of(rank)))
    return flat(model)


@SEVERAL_GRADIENTS
@pytest.mark.parametrize("budget", [None, "90%"])
def test_several_gradients_a_step_are_recomputed_exactly(optimizer, budget):
    def fit_deep(*callbacks):
        model = Blocks(optimizer)
        model.blocks.extend(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(4))
        make_trainer(callbacks=list(callbacks)).fit(model, loader(list(torch.randn(4, 500, 4))))
        return flat(model)

    activations = le.ActivationCheckpointing("blocks.?", memory_budget=budget)
    assert torch.equal(fit_deep(activations), fit_deep())
    assert activations.plan.checkpointed_modules


def step_with_closure(model, optimizer, step, rank):
    def closure():
        optimizer.zero_grad()
        (loss := model.training_step(batches_of(rank)[step])).backward()
        return loss

    optimizer.step(closure)


def average_updates(optimizer):
    return fit(optimizer, le.UpdateCompression(sync_every=2, **PLAIN_AVERAGING))


@SEVERAL_GRADIENTS
def test_several_gradients_a_step_suit_update_compression(ranks, optimizer):
    expected = local_sgd(2, 8, 2, optimizer, step_with_closure, make=partial(Blocks, optimizer))
    for weights in ranks(2).run(average_updates, optimizer):
        assert_alike(weights, expected)


def refuse_and_follow_the_advice(optimizer, encoding):
    warnings.filterwarnings("ignore", "Gradient compression has not been measured")
    message = "calls its closure more than once.*UpdateCompression.*threshold=0"
    model, batches = Blocks(optimizer), loader(batches_of(dist.get_rank()))
    with pytest.raises(ValueError, match=message):
        make_trainer(callbacks=[le.GradientCompression(warmup_steps=4)]).fit(model, batches)
    assert torch.equal(flat(model), flat(Blocks(optimizer)))

    ddp = nn.parallel.DistributedDataParallel(Blocks(optimizer).blocks)
    ddp.training_step, stepper = lambda batch: ddp(batch).sum(), optimizer(ddp.parameters())
    le.compress_gradients(ddp, stepper)
    with pytest.raises(ValueError, match=message):
        step_with_closure(ddp, stepper, 0, dist.get_rank())

    assert_alike(fit(optimizer, le.GradientCompression(0, encoding=encoding)), fit(optimizer))


@SEVERAL_GRADIENTS
def test_gradient_compression_refuses_several_gradients_a_step(ranks, optimizer):
    ranks(2).run(
        refuse_and_follow_the_advice, optimizer, "bfloat16" if optimizer is SAM else "float32"
    )


def compress_gradients_of(optimizer):
    weights = fit(partial(optimizer, lr=0.1), compression := le.GradientCompression())
    assert compression.state.steps == 8
    return weights


@pytest.mark.parametrize("optimizer", [MovesFirst, Noisy, Zeroes])
def test_gradient_compression_takes_one_gradient_at_any_weights(ranks, optimizer):
    assert torch.equal(*ranks(2).run(compress_gradients_of, optimizer))


class OwnSignature(torch.optim.Optimizer):
    """Takes a loss or a function that returns one, and a factor on its step."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})

    def step(self, source, factor=0.0):
        loss = source(keep_graph=True) if callable(source) else source
        for weight in self.param_groups[0]["params"]:
            weight.data -= factor * weight.grad
        return loss


def step_with_own_arguments(compress, as_function):
    warnings.filterwarnings("ignore", "Gradient compression has not been measured")
    ddp = nn.parallel.DistributedDataParallel(Blocks(sgd).blocks)
    optimizer, before = OwnSignature(ddp.parameters()), flat(ddp)
    compression = compress(ddp, optimizer)

    def evaluate(*, keep_graph):
        (loss := ddp(torch.ones(4)).sum()).backward(retain_graph=keep_graph)
        return loss

    assert optimizer.step(evaluate if as_function else evaluate(keep_graph=False), 0.25).isfinite()
    gradient = torch.cat([weight.grad.flatten() for weight in ddp.parameters()])
    assert gradient.any()
    torch.testing.assert_close(flat(ddp), before - 0.25 * gradient)
    getattr(compression, "close", lambda: None)()


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("compress", [le.compress_gradients, le.compress_updates])
def test_an_optimizer_gets_the_arguments_of_its_own_step(ranks, compress, as_function):
    ranks(2).run(step_with_own_arguments, compress, as_function)
