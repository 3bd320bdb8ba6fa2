"""Saved states that are refused, and by which name."""

import math
import re

import pytest
import torch

from lightning_efficient._shared.saved_state import (
    Each,
    Finite,
    OrNone,
    SomeOf,
    check_entries,
    check_format,
)

EXPECTED = {
    "steps": int,
    "threshold": float | None,
    "mode": {"mean", "sum"},
    "window": OrNone({"weights": Each(float, list), "gradients": SomeOf({"w": torch.Size([2])})}),
    "counts": Each(int),
    "last_loss": float | None,
    "residual": Finite(torch.Size([2])),
}


def state(**changes):
    window = {"weights": [1, 0.5], "gradients": {"w": torch.ones(2)}}
    numbers = {"steps": 3, "threshold": 1, "last_loss": 0.5, "residual": -torch.ones(2)}
    return {**numbers, "mode": "sum", "window": window, "counts": {0: 1}} | changes


def window(**changes):
    return state(window=state()["window"] | changes)


@pytest.mark.parametrize(
    "whole",
    [
        state(),
        state(steps=0, threshold=None, window=None, counts={}),
        window(gradients={}, extra=-1),
        window(gradients={"w": torch.full((2,), math.inf)}),  # of a step that will be skipped
        *(state(last_loss=loss) for loss in (-1.0, math.inf, math.nan)),
    ],
)
def test_a_whole_state_passes(whole):
    assert check_entries("Piece", whole, EXPECTED) is None


@pytest.mark.parametrize(
    ("damaged", "fault"),
    [
        (state(steps={}), "state['steps'] should be int, but is {}"),
        (state(steps=True), "state['steps'] should be int, but is True"),
        (state(steps=1.5), "state['steps'] should be int, but is 1.5"),
        (state(threshold="1"), "state['threshold'] should be float or NoneType, but is '1'"),
        (state(steps=-1), "state['steps'] should be finite and at least 0, but is -1"),
        (state(threshold=math.nan), "['threshold'] should be finite and at least 0, but is nan"),
        (state(counts={"a": -2}), "state['counts']['a'] should be finite and at least 0"),
        (window(weights=[math.inf]), "['weights'][0] should be finite and at least 0, but is inf"),
        (state(residual=torch.tensor([0, math.nan])), "state['residual'] should be finite"),
        (state(residual=None), "state['residual'] should be a tensor of shape (2,), but is None"),
        (state(mode=[]), "state['mode'] should be one of 'mean', 'sum', but is []"),
        (state(counts=[1]), "state['counts'] should be dict, but is [1]"),
        (state(counts={"a": None}), "state['counts']['a'] should be int, but is None"),
        (state(window=3), "state['window'] should be dict, but is 3"),
        (state(window={"weights": []}), "state['window']['gradients'] is missing"),
        (window(weights=[1, "x"]), "state['window']['weights'][1] should be float"),
        (window(gradients={"v": 1}), "state['window']['gradients']['v'] is unexpected"),
        (window(gradients={"w": torch.ones(1)}), "shape (2,), but is a tensor of shape (1,)"),
        (window(gradients={"w": [1, 1]}), "should be a tensor of shape (2,), but is [1, 1]"),
        ({}, "state['mode'] is missing; and 4 more"),
    ],
)
def test_a_fault_is_named(damaged, fault):
    with pytest.raises(ValueError, match=f"Piece.*{re.escape(fault)}"):
        check_entries("Piece", damaged, EXPECTED)


def test_versions():
    assert check_format("Piece", {"version": 1}, 2) == 1
    with pytest.raises(ValueError, match=r"version 3.*up to 2.*Upgrade"):
        check_format("Piece", {"version": 3}, 2)
    for foreign in ({}, {"version": "1"}, {"version": 0}, None):
        with pytest.raises(ValueError, match="not written by Piece"):
            check_format("Piece", foreign, 2)
