"""The private names of torch that only loss scaling needs, each with its reason.

``tests/test_private.py`` fails when one of them moves.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._private import multiply_all


def unscale_and_check(tensors: Sequence[Tensor], inverse_scale: float, found: Tensor) -> None:
    """``GradScaler``'s fused kernel. The class would also own the scale and the decision to skip.

    ``tensors`` share a device and a dtype. ``found`` becomes 1 if any value is not finite.
    """
    if tensors[0].dtype != torch.bfloat16:
        inverse = torch.full_like(found, inverse_scale)
        torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), found, inverse)
    elif filled := [each for each in tensors if each.numel()]:  # CUDA's kernel takes no bf16
        multiply_all(filled, inverse_scale)
        found.masked_fill_(~largest_magnitudes(filled, found.device).isfinite().all(), 1)


def largest_magnitudes(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Each tensor's largest magnitude, or NaN, in a few kernel launches. None may be empty."""
    if device.type == "cpu":  # where that norm is not vectorised
        return torch.stack([tensor.abs().amax() for tensor in tensors])
    return torch.stack([norm.to(device) for norm in torch._foreach_norm(list(tensors), torch.inf)])


def has_step_hooks(optimizer: Any) -> bool:
    """Whether other code runs with a step. Schedulers mark their wrapper, which does nothing."""
    wrapper = vars(optimizer).get("step")
    tables = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    return any(getattr(optimizer, name, True) for name in tables) or (
        wrapper is not None and not hasattr(wrapper, "_wrapped_by_lr_sched")
    )


def clean_steps_of_grad_scaler(state: object) -> int | None:
    """The progress toward growth in a ``GradScaler``'s state, or None for any other state."""
    return state.get("_growth_tracker") if isinstance(state, Mapping) else None
