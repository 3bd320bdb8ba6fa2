import random

import pytest
import torch

from lightning_efficient import LossScalingPrecision
from lightning_efficient.precision.scale import ScaleRule


def make_rule(**settings):
    defaults = {
        "init_scale": 1024.0,
        "growth_factor": 2.0,
        "backoff_factor": 0.5,
        "growth_interval": 2,
        "hysteresis": 1,
        "min_scale": 1e-30,
        "max_scale": 1e30,
        "dynamic": True,
    }
    return ScaleRule(**defaults | settings)


def scales(rule, overflows):
    state, seen = rule.start(), []
    for overflowed in overflows:
        state = rule.advance(state, bool(overflowed))
        seen.append(state.scale)
    return seen


@pytest.mark.parametrize("seed", range(10))
def test_follows_grad_scaler_exactly(seed):
    random.seed(seed)
    settings = {
        "init_scale": random.uniform(1, 1e5),
        "growth_factor": random.choice([2.0, random.uniform(1.1, 3)]),
        "backoff_factor": random.choice([0.5, random.uniform(0.3, 0.9)]),
        "growth_interval": random.randint(1, 6),
    }
    overflows = [random.random() < 0.3 for _ in range(60)]
    scaler, weight = torch.amp.GradScaler("cpu", **settings), torch.ones((), requires_grad=True)
    optimizer, expected = torch.optim.SGD([weight], lr=0), []
    for overflowed in overflows:
        optimizer.zero_grad()
        scaler.scale(weight * (torch.inf if overflowed else 1e-9)).backward()
        scaler.step(optimizer)
        scaler.update()
        expected.append(scaler.get_scale())
    assert scales(make_rule(**settings), overflows) == expected


def test_hysteresis_is_refilled_by_growth_alone():
    seen = scales(make_rule(init_scale=64, hysteresis=3), [1, 0, 1, 1, 1, 0, 0, 1, 1, 1])
    assert seen == [64, 64, 64, 32, 16, 16, 32, 32, 32, 16]


def test_bounds_and_static_mode():
    bounded = make_rule(init_scale=4, min_scale=3, max_scale=8, growth_interval=1)
    assert scales(bounded, [0, 0, 1, 1, 1]) == [8, 8, 4, 3, 3]
    assert scales(make_rule(dynamic=False), [1, 0, 0, 0]) == [1024] * 4


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("precision", "16-true", ValueError),
        ("init_scale", 0.5, ValueError),
        ("init_scale", 2.0**30, ValueError),
        ("init_scale", "65536", TypeError),
        ("growth_factor", 1, ValueError),
        ("backoff_factor", 1, ValueError),
        ("growth_interval", 0, ValueError),
        ("growth_interval", 2.5, TypeError),
        ("hysteresis", 0, ValueError),
        ("min_scale", 0, ValueError),
        ("max_scale", float("inf"), ValueError),
        ("dynamic", "false", TypeError),
        ("max_consecutive_skips", -1, ValueError),
        ("fp32_modules", 3, TypeError),
    ],
)
def test_bad_arguments(name, value, error):
    with pytest.raises(error, match=f"`{name}`.*got {value!r}"):
        LossScalingPrecision(**{name: value})
