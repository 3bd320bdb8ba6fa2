"""The format of a saved state: migrating older versions, and refusing damaged ones."""

from collections.abc import Mapping
from typing import Any, get_args

import torch

from lightning_efficient._format import Each, Expected, Finite, SomeOf, check_entries, check_format
from lightning_efficient.compression.control import SAVED_THRESHOLDS
from lightning_efficient.compression.layout import ThresholdKind
from lightning_efficient.compression.residuals import KINDS, as_real

FORMAT_VERSION = 2
OWNER = "GradientCompression"


def shapes_of(parameters: Mapping[str, torch.Tensor]) -> dict[str, list[int]]:
    """The ``"shapes"`` of a saved state."""
    return {name: list(parameter.shape) for name, parameter in parameters.items()}


def checked_state(
    state: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]
) -> Mapping[str, Any]:
    """Return the hook's ``state`` in the newest format, if it is whole and fits ``parameters``."""
    if check_format(OWNER, state, FORMAT_VERSION) == 1:
        state = _from_version_1(state)
    check_entries(OWNER, state, {"spikes": {"usual_norm": float}})
    check_compressor_state(OWNER, state, parameters)
    return state


def check_compressor_state(
    owner: str, state: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]
) -> None:
    """Refuse anything but a ``Compressor``'s whole state, beside the ``parameters``' shapes."""
    outline: dict[str, Expected] = {
        "shapes": Each(Each(int, list)),
        "steps": int,
        "thresholds": SomeOf(dict.fromkeys(get_args(ThresholdKind), SAVED_THRESHOLDS)),
        "held": dict.fromkeys(("thresholds", *KINDS), Each(str, list)),
    }
    check_entries(owner, state, outline)
    shapes = shapes_of(parameters)
    for name in sorted(shapes.keys() | state["shapes"].keys()):
        if shapes.get(name) != state["shapes"].get(name):
            raise ValueError(
                f"The compression state was saved for another model: parameter {name!r} is "
                f"{state['shapes'].get(name, 'absent')} there and {shapes.get(name, 'absent')} "
                "here. Resume with the same model, or load only the weights."
            )
    real_shapes = {name: Finite(as_real(each).shape) for name, each in parameters.items()}
    check_entries(owner, state, dict.fromkeys(KINDS, SomeOf(real_shapes)))
    # Frozen and sparse parameters have no entries, so only this list can show that one is missing.
    held = {kind: dict.fromkeys(names, object) for kind, names in state["held"].items()}
    check_entries(owner, state, held)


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
