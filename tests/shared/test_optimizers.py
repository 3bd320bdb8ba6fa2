"""What an optimizer is, told by its behaviour."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from lightning_efficient._shared.optimizers import Traits
from tests.compression.updates.models import ScheduleFree, Signs

KINDS = "adam", "sgd", "lion", "muon", "schedule_free", "adaptive", "scale_invariant"


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (optim.RAdam, {"adam", "adaptive", "scale_invariant"}),
        (partial(optim.SGD, momentum=0.9), {"sgd"}),
        (Signs, {"lion", "adaptive", "scale_invariant"}),
        (optim.Muon, {"muon", "scale_invariant"}),
        (optim.RMSprop, {"adaptive", "scale_invariant"}),
        (ScheduleFree, {"schedule_free", "adaptive"}),
        (optim.LBFGS, set()),  # which cannot be tried without a closure
    ],
)
def test_the_family(build, expected):
    optimizer = build([nn.Parameter(torch.ones(4, 4))])
    traits = Traits(optimizer, optimizer.param_groups[0])
    assert {kind for kind in KINDS if getattr(traits, f"is_{kind}")} == expected


class Cautious(optim.SGD):
    """Decays only where that agrees with the step."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            penalty = group["weight_decay"] * weight * (weight * weight.grad > 0)
            weight.sub_(weight.grad.sign() + penalty, alpha=group["lr"])


@pytest.mark.parametrize(
    ("build", "dtype", "expected"),
    [
        (optim.AdamW, torch.float32, (True, 1, 0)),
        (optim.Muon, torch.float32, (True, 1, 0)),
        (partial(optim.SGD, momentum=0.9), torch.float32, (True, 1, 1)),
        (optim.Adam, torch.float32, (False, 0, 0)),
        (Cautious, torch.float32, (True, 0, 0)),
        (optim.AdamW, torch.bfloat16, (True, 0, 0)),
    ],
)
def test_the_kind_of_decay_is_told_by_behaviour(build, dtype, expected):
    optimizer = build([nn.Parameter(torch.ones(4, 4, dtype=dtype))], weight_decay=0.1)
    assert Traits(optimizer, optimizer.param_groups[0]).decay == expected
