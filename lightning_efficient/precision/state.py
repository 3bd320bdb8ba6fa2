"""Reading the scaler's saved state, in any format that it has had."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_efficient._compat.torch_wrappers import clean_steps_of_grad_scaler
from lightning_efficient._shared.arguments import check_number
from lightning_efficient._shared.saved_state import (
    Each,
    Expected,
    OrNone,
    check_entries,
    check_format,
)
from lightning_efficient.precision.accounting import NO_STEPS

FORMAT_VERSION = 2

_ENTRIES: dict[str, Expected] = {
    "total_steps": int,
    "skipped_steps": int,
    "last_step_skipped": bool,
    "last_loss": float | None,
    "consecutive_skips": Each(int),
    "overflows": Each(int),
    "precision": {"16-mixed", "bf16-mixed"},
    "scale": float,
    "clean_steps": int,
    "overflows_since_growth": int,
    "buffers": OrNone(Each(Tensor)),
}


def read_state(
    owner: str, state: Mapping[str, Any], buffers: Mapping[str, Expected]
) -> Mapping[str, Any]:
    """Return the state in the current format, or refuse it. ``buffers`` are the model's."""
    if (clean_steps := clean_steps_of_grad_scaler(state)) is not None:
        new_run = {"precision": "16-mixed", "overflows_since_growth": 0, "buffers": None}
        state = {**state, **new_run, **NO_STEPS._asdict(), "clean_steps": clean_steps}
    elif check_format(owner, state, FORMAT_VERSION) == 1:
        state = {**state, "overflows_since_growth": 0}  # which version 1 did not save
    check_entries(owner, state, _ENTRIES)
    check_entries(owner, state, {"buffers": OrNone(buffers)})
    check_number("state['scale']", state["scale"], "above 0", lambda scale: scale > 0)
    return state
