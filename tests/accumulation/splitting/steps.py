"""Steps from functions, and their training whole and in parts, in float64."""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from lightning_efficient import GradientAccumulator
from tests.accumulation.regression import fit

WIDTH, LENGTH = 6, 4


class Step(L.LightningModule):
    """``loss(self, batch)`` is its step. ``step_rows`` has each batch's calls of it."""

    def __init__(self, loss, **modules):
        super().__init__()
        self.loss_of = loss
        for name, module in (modules or {"net": encoder()}).items():
            self.add_module(name, module)
        self.gradients, self.losses, self.logs = [], [], []
        self.step_rows = []

    def training_step(self, batch, batch_idx):
        self.step_rows[-1].append(len(batch["y"]))
        return self.loss_of(self, batch)

    def on_train_batch_start(self, batch, batch_idx):
        self.step_rows.append([])
        torch.manual_seed(batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].double())
        metrics = self.trainer.callback_metrics
        self.logs.append({name: x.clone() for name, x in metrics.items() if "/" not in name})

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(
            {name: x.grad.clone() for name, x in self.named_parameters() if x.grad is not None}
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


class Rows:
    """The most rows that a layer is given with a graph. No rehearsal rewinds it."""

    __slots__ = ()
    most = 0

    def __call__(self, module, inputs):
        if torch.is_grad_enabled():
            Rows.most = max(Rows.most, len(inputs[0]))


def encoder(*middle, watched=True):
    """Its first layer reports to ``Rows``."""
    layers = nn.Linear(WIDTH, 32), *middle, nn.Tanh(), nn.Linear(32, 32), nn.Tanh()
    if watched:
        layers[0].register_forward_pre_hook(Rows())
    return nn.Sequential(*layers, nn.Linear(32, WIDTH)).double()


def batches(*sizes, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)

    def batch(size):
        lengths = torch.randint(LENGTH + 1, (size, 1), generator=generator)
        mask = torch.arange(LENGTH) < lengths
        return {
            "x": torch.randn(size, WIDTH, generator=generator, dtype=dtype),
            "other": torch.randn(size, WIDTH, generator=generator, dtype=dtype),
            "tokens": torch.randn(size, LENGTH, WIDTH, generator=generator, dtype=dtype),
            "mask": mask,
            "y": torch.randint(WIDTH, (size,), generator=generator),
            "items": mask.sum(),
        }

    return list(map(batch, sizes))


def contrast(first, second):
    scores = 5 * F.normalize(first, dim=-1) @ F.normalize(second, dim=-1).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def info_nce(model, batch):
    return contrast(model.net(batch["x"]), model.net(batch["other"]))


def entropy(model, batch):
    return F.cross_entropy(model.net(batch["x"]), batch["y"])


def train(model, data, size, *callbacks, length=1, accumulator=None, **settings):
    """A copy of the model, after training. ``Rows.most`` is then of this run."""
    model, Rows.most = copy.deepcopy(model), 0
    pieces = GradientAccumulator(length, micro_batch_size=size, **accumulator or {}), *callbacks
    fit(model, data() if callable(data) else copy.deepcopy(data), *pieces, **settings)
    return model


def assert_alike(parts, whole, tolerance=1e-9):
    assert any(x.any() for x in whole.gradients[-1].values())
    for name in "gradients", "losses":
        own, true = getattr(parts, name), getattr(whole, name)
        torch.testing.assert_close(own, true, rtol=tolerance, atol=tolerance / 10)
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=tolerance)
    torch.testing.assert_close(parts.logs, whole.logs, rtol=max(tolerance, 1e-5), atol=1e-6)


def assert_exact(model, data, size, *callbacks, tolerance=1e-9, **settings):
    """Returns the model that was trained in parts."""
    plain = {name: value for name, value in settings.items() if name != "accumulator"}
    whole = train(model, data, None, **plain)
    parts = train(model, data, size, *callbacks, **settings)
    assert_alike(parts, whole, tolerance)
    return parts


def sees_whole(model, batch=-1):
    """Whether the step ran once on that batch."""
    return len(model.step_rows[batch]) == 1
