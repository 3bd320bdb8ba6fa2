"""The cells of the manual's compatibility table that no piece's own tests cover."""

import warnings

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

import lightning_efficient as le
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


def train(model, *callbacks):
    """Four windows with loss scaling and accumulation, of which one overflows on one rank."""
    rank = dist.get_rank()
    batches = list(torch.randn(8, 5, 4, generator=torch.Generator().manual_seed(rank)))
    if rank == 1:
        batches[OVERFLOW] = batches[OVERFLOW] * torch.inf
    precision = le.LossScalingPrecision(init_scale=8)
    callbacks = [le.GradientAccumulator(2, weight="samples"), *callbacks]
    make_trainer(plugins=precision, callbacks=callbacks).fit(model, loader(batches))
    assert precision.total_steps == 4
    assert rank == 0 or precision.skipped_steps == 1
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_alike(weights, expected):
    start = nn.utils.parameters_to_vector(Blocks(sgd).parameters())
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
