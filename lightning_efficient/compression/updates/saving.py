"""The format of a saved state of update compression."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_efficient._shared.saved_state import (
    Each,
    Expected,
    SomeOf,
    check_entries,
    check_format,
)
from lightning_efficient.compression.control import SAVED_THRESHOLDS
from lightning_efficient.compression.gradients.residuals import as_real

FORMAT_VERSION = 2
OWNER = "UpdateCompression"


def check_state(state: Mapping[str, Any], parameters: Mapping[str, Tensor], loops: int) -> None:
    """Refuse a state that is damaged, or is not for these parameters and so many optimizers."""
    version = check_format(OWNER, state, FORMAT_VERSION)
    shapes = SomeOf({name: as_real(parameter).shape for name, parameter in parameters.items()})
    loop: dict[str, Expected] = {
        "steps": int,
        "exchanges": int,
        "outer_lr": float,
        "arrays": Each(Each(str, list), list),
        "thresholds": SAVED_THRESHOLDS,
        "residual": shapes,
        "velocity": shapes,
        "followers": Each(str, list),
        "lead": shapes,
    }
    if version > 1:
        loop["constrained"] = Each(str, list)
    totals = dict.fromkeys(("sent_bytes", "dense_bytes"), int)
    check_entries(OWNER, state, {**totals, "optimizers": Each(loop, list)})
    if len(state["optimizers"]) != loops:
        raise ValueError(
            f"The {OWNER} state was saved for {len(state['optimizers'])} optimizers, but this run "
            f"has {loops}. Resume with the same optimizers, or load only the weights."
        )
    for saved in state["optimizers"]:
        names = dict.fromkeys((name for array in saved["arrays"] for name in array), Tensor)
        check_entries(OWNER, saved, {"residual": names})
        if "shard_thresholds" in saved:  # of a sharded model
            check_entries(OWNER, saved, {"shard_thresholds": Each(SAVED_THRESHOLDS, list)})
