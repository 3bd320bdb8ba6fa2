"""A small model whose ranks see different data, and the independent answers to compare with."""

import copy
from contextlib import contextmanager

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_efficient import FixedThreshold

PLAIN_AVERAGING = {
    "threshold": FixedThreshold(0),
    "encoding": "float32",
    "outer_lr": 1,
    "overlap": False,
}


def network(norm=False):
    """Several tiles of weights, so that each of three ranks owns some."""
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(96) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(40, 96), middle, nn.Tanh(), nn.Linear(96, 3))


def batch(step, rank=None):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(100 * step + rank)
    inputs = torch.randn(4 + rank, 40, generator=generator)
    return inputs, inputs[:, :3] + 0.3 * torch.randn(len(inputs), 3, generator=generator)


def loss_of(model, data):
    return nn.functional.mse_loss(model(data[0]).float(), data[1].float())


def take_step(model, optimizer, step, rank=None):
    optimizer.zero_grad()
    loss_of(model, batch(step, rank)).backward()
    optimizer.step()


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def local_sgd(ranks, steps, every, build=adamw, step=take_step, outer=None, make=network):
    """All ranks in one process. ``outer`` builds torch's optimizer for the mean update."""
    shared = make()
    models = [copy.deepcopy(shared) for _ in range(ranks)]
    optimizers = [build(model.parameters()) for model in models]
    outer = (outer or (lambda weights: torch.optim.SGD(weights, lr=1)))(shared.parameters())
    for index in range(steps):
        for rank, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            step(model, optimizer, index, rank)
        if (index + 1) % every == 0 or index + 1 == steps:
            for weight, *own in zip(
                *(each.parameters() for each in [shared, *models]), strict=True
            ):
                weight.grad = (weight - torch.stack(own).mean(0)).detach()
            outer.step()
            for model in models:
                model.load_state_dict(shared.state_dict())
    return flat(shared)


def assert_all_equal(tensors):
    assert all(torch.equal(each, tensors[0]) for each in tensors[1:])


class Signs(torch.optim.Optimizer):
    """Lion, under a name that gives nothing away."""

    def __init__(self, params, lr=0.01, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            weight.sub_(mean.lerp(weight.grad, 1 - group["betas"][0]).sign(), alpha=group["lr"])
            mean.lerp_(weight.grad, 1 - group["betas"][1])


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD: the weights lie between a fast copy and its running average."""

    def __init__(self, params, lr=0.05, betas=(0.9, 0.999)):
        super().__init__(params, {"lr": lr, "betas": betas, "k": 0, "train_mode": True})

    def _move(self, train_mode):
        (group,) = self.param_groups
        beta = group["betas"][0]
        for weight in group["params"] if group["train_mode"] != train_mode else ():
            if self.state[weight]:
                weight.data.lerp_(self.state[weight]["z"], 1 - (beta if train_mode else 1 / beta))
        group["train_mode"] = train_mode

    def train(self):
        self._move(True)

    def eval(self):
        self._move(False)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["k"] += 1
        for weight in group["params"]:
            z, share = self.state[weight].setdefault("z", weight.clone()), 1 / group["k"]
            factor = group["lr"] * (group["betas"][0] * (1 - share) - 1)
            weight.lerp_(z, share).add_(weight.grad, alpha=factor)
            z.sub_(weight.grad, alpha=group["lr"])


@contextmanager
def counted_collectives():
    """Yields a list of every collective operator that runs, DDP's own included."""
    seen = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "c10d":
                seen.append(operator.__name__)
            return operator(*args, **kwargs or {})

    with Counter():
        yield seen


class Module(L.LightningModule):
    """Batches are step numbers. ``bad`` holds the (rank, step) pairs whose loss is NaN."""

    def __init__(self, build=adamw, norm=False, bad=(), scheduled=False):
        super().__init__()
        self.network, self.build = network(norm), build
        self.bad, self.scheduled, self.validated = bad, scheduled, []

    def training_step(self, data):
        *data, step = data
        loss = loss_of(self.network, data)
        return loss * torch.nan if (self.global_rank, int(step[0])) in self.bad else loss

    def validation_step(self, _):
        self.validated.append(torch.cat([each.flatten() for each in self.state_dict().values()]))

    def configure_optimizers(self):
        optimizer = self.build(self.parameters())
        if not self.scheduled:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Steps:
    """A loader of this rank's batches, each with its number, that resumes where it stopped."""

    def __init__(self, count):
        self.count, self.position = count, 0

    def __len__(self):
        return self.count

    def __iter__(self):
        for step in range(self.position, self.count):
            self.position = step + 1
            data = batch(step, dist.get_rank() if dist.is_initialized() else 0)
            yield *data, torch.full((len(data[0]),), step)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]
