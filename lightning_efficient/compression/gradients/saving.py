"""The format of a saved state: migrating older versions, and refusing what does not fit."""

import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias, get_args

import torch

from lightning_efficient._compat.fsdp import local
from lightning_efficient._shared.saved_state import (
    Each,
    Expected,
    Finite,
    SomeOf,
    check_entries,
    check_format,
)
from lightning_efficient.compression.gradients.residuals import KINDS
from lightning_efficient.compression.levels import is_intact
from lightning_efficient.compression.parameters import as_real
from lightning_efficient.compression.thresholds import SAVED_THRESHOLDS
from lightning_efficient.compression.wire.layout import ThresholdKind

FORMAT_VERSION = 3
OWNER = "GradientCompression"

Fingerprints: TypeAlias = dict[str, tuple[torch.Size, int]]
_SAMPLE = 4096  # entries of each parameter


def shapes_of(parameters: Mapping[str, torch.Tensor]) -> dict[str, list[int]]:
    """The ``"shapes"`` of a saved state."""
    return {name: list(parameter.shape) for name, parameter in parameters.items()}


def checked_state(
    state: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]
) -> Mapping[str, Any]:
    """The part of the hook's ``state`` that is for ``parameters``, in the newest format.

    Layers may have been added, removed, frozen or thawed since. A damaged state is refused.
    """
    if (version := check_format(OWNER, state, FORMAT_VERSION)) == 1:
        state = _from_version_1(state)
    if version < 3:
        state = {**state, "levels": {"measured": None, "losses": None}}
    outline: dict[str, Expected] = {
        "shapes": Each(Each(int, list)),
        "steps": int,
        "levels": dict.fromkeys(("measured", "losses"), str | None),
        "spikes": {"usual_norm": float},
        "thresholds": SomeOf(dict.fromkeys(get_args(ThresholdKind), SAVED_THRESHOLDS)),
        "held": dict.fromkeys(("thresholds", *KINDS), Each(str, list)),
        **dict.fromkeys(KINDS, Each(torch.Tensor)),
    }
    check_entries(OWNER, state, outline)
    if not is_intact(state["levels"]):
        raise ValueError(f"{OWNER}'s state cannot be loaded: its `levels` are {state['levels']}.")
    # Frozen and sparse parameters have no entries, so only this list can show that one is missing.
    held = {kind: dict.fromkeys(names, object) for kind, names in state["held"].items()}
    check_entries(OWNER, state, {**held, "shapes": dict.fromkeys(state["residual"], list)})
    shapes, names = shapes_of(parameters), sorted(state["residual"])
    for name in [name for name in names if name in shapes] or names:
        if shapes.get(name) != state["shapes"][name]:
            raise ValueError(
                f"The compression state was saved for another model: parameter {name!r} is "
                f"{state['shapes'][name]} there and {shapes.get(name, 'absent')} here. Resume "
                "with the same model, or load only the weights."
            )
    own: dict[str, Any] = {k: {n: t for n, t in state[k].items() if n in shapes} for k in KINDS}
    real_shapes = {name: Finite(as_real(each).shape) for name, each in parameters.items()}
    check_entries(OWNER, own, dict.fromkeys(KINDS, SomeOf(real_shapes)))
    return {**state, **own}


def fingerprints(parameters: Mapping[str, torch.Tensor]) -> Fingerprints:
    """Each one's shape and a checksum of a sample of this rank's part, the same on any device."""
    prints = {}
    for name, parameter in parameters.items():
        flat = as_real(local(parameter)).flatten()
        sample = flat[:: len(flat) // _SAMPLE | 1].cpu().float().contiguous()
        prints[name] = parameter.shape, zlib.crc32(sample.numpy().tobytes())
    return prints


def _from_version_1(state: Mapping[str, Any]) -> Mapping[str, Any]:
    entries = {"relative": bool, "control": dict, "owner_control": dict, "residual": dict}
    check_entries(OWNER, state, entries)
    second_moment = {}
    if state["relative"]:
        check_entries(OWNER, state, {"size": dict.fromkeys(state["residual"], torch.Tensor)})
        second_moment = state["size"]
    kind = "relative" if state["relative"] else "absolute"
    controls = {"sender": state["control"], "owner": state["owner_control"], "rule": None}
    return {
        **state,
        "thresholds": {kind: controls},
        "spikes": {"usual_norm": 0.0},
        "second_moment": second_moment,
        "held": {"thresholds": [kind], **{each: list(second_moment) for each in KINDS}},
    }
