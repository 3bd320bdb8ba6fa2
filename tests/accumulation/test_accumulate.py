"""``accumulate`` in a plain loop, under Fabric and in manual optimization."""

import importlib
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import LossScaler, LossScalingPrecision, accumulate
from tests.accumulation.regression import (
    Regression,
    fit,
    make_batches,
    mean_of_means,
    network,
    own,
    sample_losses,
    train_by_big_batches,
)
from tests.accumulation.test_exactness import OBJECTIVES
from tests.precision.models import assert_near, gradients, weights
from tests.trainers import loader, make_trainer


def mean_loss(model, batch):
    """NaN, with NaN gradients, for an empty batch."""
    return sample_losses(model, batch).sum() / len(batch)


def big_batch(window, objective="samples"):
    _, (loss,), (gradient,) = train_by_big_batches([window], objective)
    return loss, gradient


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12, check_device=False)


@pytest.mark.parametrize("seed", range(15))
def test_any_sizes_gaps_and_earlier_gradients(seed, device):
    random.seed(seed)
    settings, objective = OBJECTIVES[seed % len(OBJECTIVES)]
    choices = [0, 1, 7, 60] if settings.get("weight") else [1, 7, 60]
    window = make_batches([3, *random.choices(choices, k=random.randint(0, 5))], seed)
    gaps = [batch for batch in window[1:] if random.random() < 0.3]
    loss, gradient = big_batch([b for b in window if all(b is not g for g in gaps)], objective)

    def loss_fn(batch):
        return None if any(batch is gap for gap in gaps) else mean_loss(model, batch.to(device))

    model = network().to(device)
    for calls in (1, 2):  # the second adds to the first, as `backward` does
        result = accumulate(model, iter(window), loss_fn, **settings)
        assert_exact(gradients(model), calls * gradient)
    assert not result.requires_grad
    if settings.get("normalize", True):
        assert result.item() == pytest.approx(loss, rel=1e-12)


def test_a_failure_loses_no_earlier_gradient():
    model, window = network(), make_batches([2, 3])
    accumulate(model, window, partial(mean_loss, model), weight="samples")
    with pytest.raises(ZeroDivisionError):
        accumulate(model, window, partial(mean_loss, model), backward=lambda loss: 1 / 0)
    assert_exact(gradients(model), big_batch(window)[1])


def test_a_parameter_outside_the_model():
    model, window = network(), make_batches([1, 0, 40, 2])
    gain = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    accumulate(model, window, lambda batch: gain * mean_loss(model, batch), weight="samples")
    assert gain.grad.item() == pytest.approx(big_batch(window)[0], rel=1e-12)


def test_earlier_gradients_follow_a_change_of_loss_scale():
    model, window = network().float(), make_batches([1, 40, 2])
    scaler = LossScaler(model, init_scale=4, growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(3):
        accumulate(
            model,
            [batch.float() for batch in window],
            partial(mean_loss, model),
            weight="samples",
            backward=lambda loss: scaler.scale(loss).backward(),
        )
        scaler.step(optimizer)
        scaler.update()
    assert_near(gradients(model), 3 * big_batch(window)[1], 1e-5)
    assert scaler.last_loss == pytest.approx(mean_loss(network(), window[-1]).item())


PER_RANK = [make_batches(sizes, seed) for seed, sizes in enumerate([[2, 0, 30], [5], [1, 9]])]


def in_groups(weight, under_fabric):
    """Ranks 0 and 2 form one group, unless Fabric puts all three in its own."""
    reductions, settings = [], {}
    if under_fabric:
        fabric = Fabric(accelerator="cpu", devices=3, strategy="ddp")
        fabric.launch()
        model, settings["backward"] = fabric.setup(network()), fabric.backward
        ddp = model._forward_module
    else:
        group = [dist.new_group([0, 2]), dist.new_group([1])][dist.get_rank() % 2]
        ddp = DistributedDataParallel(network(), process_group=group, gradient_as_bucket_view=True)
        model = ddp

    def count(_, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(ddp.process_group, bucket)

    ddp.register_comm_hook(None, count)
    window = [batch for batch in own(PER_RANK) if weight or len(batch)]
    for set_to_none in (True, False, True):
        model.zero_grad(set_to_none)
        loss = accumulate(model, window, partial(mean_loss, model), weight=weight, **settings)
    assert reductions == [0, 0, 0]
    return loss.item(), gradients(model)


@pytest.mark.parametrize("weight", ["samples", None])
@pytest.mark.parametrize("under_fabric", [False, True])
def test_ranks_with_windows_of_different_lengths(ranks, weight, under_fabric):
    groups = [[0, 1, 2]] * 3 if under_fabric else [[0, 2], [1], [0, 2]]
    for result, group in zip(ranks(3).run(in_groups, weight, under_fabric), groups, strict=True):
        window = [batch for rank in group for batch in PER_RANK[rank] if len(batch)]
        assert_exact(result, big_batch(window, weight or mean_of_means))


def scale_the_bare_module():
    scaler = LossScaler(bare := network().float())
    ddp, window = DistributedDataParallel(bare), [batch.float() for batch in own(PER_RANK)]
    settings = {"weight": "samples", "backward": lambda loss: scaler.scale(loss).backward()}
    loss = accumulate(ddp, window, partial(mean_loss, ddp), **settings)
    scaler.unscale_(torch.optim.SGD(bare.parameters()))
    return loss.item(), gradients(bare).double()


def test_a_scaler_that_does_not_know_the_wrapper(ranks):
    expected = big_batch(PER_RANK[0] + PER_RANK[1])
    torch.testing.assert_close(
        ranks(2).run(scale_the_bare_module), [expected] * 2, rtol=0, atol=1e-5
    )


def muon_and_adamw(net):
    matrices, vectors = ([p for p in net.parameters() if p.ndim == ndim] for ndim in (2, 1))
    return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(vectors, 0.02)]


def manual_module(namespace, own_scaler):
    class Manual(importlib.import_module(namespace).LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.net, self.seen = False, network().float(), []
            self.scaler = LossScaler(self, init_scale=64, growth_interval=1) if own_scaler else None

        def training_step(self, window):
            self.zero_grad()
            run = partial(accumulate, self, window, partial(mean_loss, self.net), weight="samples")
            if scaler := self.scaler:
                with scaler.autocast():
                    run(backward=lambda loss: self.manual_backward(scaler.scale(loss)))
                for optimizer in self.optimizers():
                    scaler.step(optimizer)
                scaler.update()
            else:
                run()
                for optimizer in self.optimizers():
                    optimizer.step()
            self.seen.append(gradients(self))

        def configure_optimizers(self):
            return muon_and_adamw(self.net)

    return Manual()


def in_manual_optimization(per_rank, namespace, scaled):
    window = [batch.float() for batch in (own(per_rank) if dist.is_initialized() else per_rank[0])]
    model = manual_module(namespace, own_scaler=scaled == "scaler")
    plugin = LossScalingPrecision(init_scale=64, growth_interval=1) if scaled == "plugin" else None
    make_trainer(namespace=namespace, plugins=plugin).fit(model, loader([window] * 3))

    net, rows = network().float(), torch.cat([b for part in per_rank for b in part]).float()
    optimizers = muon_and_adamw(net)
    assert len(model.seen) == 3
    for seen in model.seen:
        net.zero_grad()
        mean_loss(net, rows).backward()
        assert_near(seen, gradients(net), 0.02 if scaled else 1e-3)
        for optimizer in optimizers:
            optimizer.step()
    assert_near(weights(model) - weights(network()), weights(net) - weights(network()), 0.05)
    return weights(model)


@pytest.mark.parametrize(
    ("namespace", "scaled"),
    [("lightning.pytorch", "plugin"), ("lightning.pytorch", "scaler"), ("pytorch_lightning", None)],
)
def test_muon_with_adamw_in_manual_optimization(ranks, namespace, scaled):
    in_manual_optimization(PER_RANK[:1], namespace, scaled)
    assert torch.equal(*ranks(2).run(in_manual_optimization, PER_RANK[:2], namespace, scaled))


class Misuses(Regression):
    def __init__(self, misuse):
        super().__init__()
        self.automatic_optimization, self.misuse = False, misuse

    def training_step(self, batch):
        self.misuse(self, [batch], partial(mean_loss, self.net))


def misuse_ddp():
    bare, window = network(), own(PER_RANK)[:1] * 2
    ddp = DistributedDataParallel(bare)
    for model in (bare, bare[0], nn.ModuleList([ddp])):
        with pytest.raises(ValueError, match="was not given that wrapper"):
            accumulate(model, window, partial(mean_loss, ddp))
    with pytest.raises(ValueError, match="did not call the DDP"):
        accumulate(ddp, window, partial(mean_loss, bare))
    with pytest.raises(ValueError, match="weight of 0"):
        accumulate(ddp, window, lambda batch: None)
    with pytest.raises(ValueError, match="static_graph=True"):
        accumulate(DistributedDataParallel(network(), static_graph=True), window, print)
    with pytest.raises(ValueError, match="was not given that wrapper"):
        fit(Misuses(lambda module, *args: accumulate(module.net, *args)), window)
    with pytest.raises(ValueError, match=r"did not reduce.*manual_backward"):
        fit(Misuses(partial(accumulate, backward=torch.Tensor.backward)), window)

    alone = network()  # a model that no wrapper runs is this rank's own
    accumulate(alone, window, partial(mean_loss, alone))
    assert_exact(gradients(alone), big_batch(window)[1])


def test_a_reduction_that_would_be_wrong_is_refused(ranks):
    ranks(2).run(misuse_ddp)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": None}, TypeError, "`model`"),
        ({"micro_batches": []}, ValueError, "empty"),
        ({"micro_batches": {"x": torch.ones(1)}}, TypeError, "got one dict"),
        ({"loss_fn": 3}, TypeError, "`loss_fn` must be a function"),
        ({"loss_fn": lambda batch: batch}, TypeError, "one element"),
        ({"backward": "yes"}, TypeError, "`backward`"),
        ({"weight": "words"}, ValueError, "`weight`"),
        ({"normalize": 1}, TypeError, "`normalize`"),
    ],
)
def test_bad_arguments(arguments, error, message):
    good = {"model": network(), "micro_batches": make_batches([2]), "loss_fn": print}
    with pytest.raises(error, match=message):
        accumulate(**good | arguments)
