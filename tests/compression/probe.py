"""A model whose gradients the test dictates, and a record of where they end up."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import CompressionState, threshold_hook

needs_interpreter = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None,
    reason="needs Triton, and runs in its interpreter where there is no GPU",
)
INTERPRETED = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy's, on overflows

SHAPES = [(40, 30), (7,), (1,), (6, 5, 3, 3), (900,), (33, 20)]


class Probe(nn.Module):
    """The loss is the dot product of parameters and inputs, so the inputs are the gradients."""

    def __init__(self, shapes=SHAPES, dtypes=(torch.float32,), channels_last=False):
        super().__init__()
        self.weights = nn.ParameterList(
            torch.zeros(shape, dtype=dtypes[i % len(dtypes)]) for i, shape in enumerate(shapes)
        )
        self.frozen = nn.Parameter(torch.zeros(5), requires_grad=False)
        self.tied = self.weights[0]
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((w * g.conj()).real.sum().double() for w, g in pairs if g is not None)

    def draw(self, step, rank, magnitude=1.0):
        generator = torch.Generator().manual_seed(1000 * step + rank)
        return [
            (magnitude * torch.randn(w.shape, generator=generator, dtype=w.dtype)).to(w.device)
            for w in self.weights
        ]


class Scaler:
    scale = 1.0

    def get_scale(self):
        return self.scale


class Experiment:
    """Steps a hooked Probe, summing in float64 what was given and what was applied."""

    def __init__(self, model=None, ddp=None, **settings):
        self.model = model or Probe()
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.ddp = DistributedDataParallel(self.model, **{"bucket_cap_mb": 0.002} | (ddp or {}))
        self.scaler = Scaler()
        self.state = CompressionState(
            self.ddp, scaler=self.scaler, **{"level": "sparse"} | settings
        )
        self.ddp.register_comm_hook(self.state, threshold_hook)
        self.given = [wide(torch.zeros_like(w)) for w in self.model.weights]
        self.applied = [wide(torch.zeros_like(w)) for w in self.model.weights]

    def step(self, gradients):
        """Return whether the step was clean."""
        self.model.zero_grad()
        (self.ddp(gradients) * self.scaler.scale).backward()
        results = [w.grad for w in self.model.weights]
        if not all(result.isfinite().all() for result in results if result is not None):
            return False
        for given, applied, gradient, result in zip(
            self.given, self.applied, gradients, results, strict=True
        ):
            given += 0 if gradient is None else wide(gradient)
            applied += 0 if result is None else wide(result) / self.scaler.scale
        return True

    def run(self, steps, magnitude=1.0):
        """Return each step's density."""
        densities = []
        for step in steps:
            assert self.step(self.model.draw(step, self.rank, magnitude))
            densities.append(self.state.last_step.density)
        return densities

    def residuals(self):
        by_name = self.state.residuals()
        names = ["tied", *(f"weights.{i}" for i in range(1, len(self.given)))]
        return [
            by_name[name].to(given) if name in by_name else torch.zeros_like(given)
            for name, given in zip(names, self.given, strict=True)
        ]

    def assert_conserved(self, tolerance=2e-5):
        for given, applied, residual in zip(
            self.given, self.applied, self.residuals(), strict=True
        ):
            torch.testing.assert_close(
                applied + mean(residual), mean(given), rtol=0, atol=tolerance
            )
            assert_replicated(applied)


def wide(tensor):
    tensor = tensor.detach().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def mean(tensor):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def assert_replicated(tensor):
    first = tensor.clone(memory_format=torch.contiguous_format)
    dist.broadcast(first, 0)
    assert torch.equal(first, tensor)
