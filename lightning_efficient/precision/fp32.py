"""What must stay in float32: trainable weights, and the modules that the user names."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat.fsdp import gathered_dtypes
from lightning_efficient._shared.selectors import (
    Selector,
    Selectors,
    check_selectors,
    select_modules,
)
from lightning_efficient._shared.sharding import named_parameters

_HALVES = (torch.float16, torch.bfloat16)


def refuse_reduced_weights(model: nn.Module, *, allows_bf16: bool = False) -> None:
    """Small updates vanish in half-precision weights, and their gradients cannot be unscaled."""
    for name, parameter in named_parameters(model).items():
        is_bf16 = parameter.dtype == torch.bfloat16
        is_allowed = parameter.dtype in (torch.float32, torch.complex64) or (
            is_bf16 and allows_bf16
        )
        if parameter.requires_grad and not is_allowed:
            raise ValueError(
                f"Loss scaling updates fp32 master weights, but the trainable parameter "
                f"{name!r} is {parameter.dtype}. Call `model.float()`, or freeze the parameter."
                + (" To train in bfloat16, use the precision 'bf16-true'." if is_bf16 else "")
            )


def warn_of_unscaled_fp16(model: nn.Module) -> None:
    """For bf16, which needs no scale. FSDP2 computes a gradient in its gathered weight's dtype."""
    if torch.float16 in gathered_dtypes(model).values():
        warnings.warn(
            "FSDP2 gathers weights in float16, but bf16 does not scale the loss, so small "
            "gradients will vanish. Use '16-mixed', or `param_dtype=torch.bfloat16`.",
            stacklevel=3,
        )


def check_fp32_modules(selectors: Selectors, precision: str) -> Sequence[Selector]:
    """The checked argument."""
    if (checked := check_selectors("fp32_modules", selectors)) and precision == "bf16-true":
        raise ValueError(
            "`fp32_modules` takes modules out of autocast, but 'bf16-true' has none: all weights "
            "are bfloat16. Use 'bf16-mixed', or remove `fp32_modules`."
        )
    return checked


def keep_in_fp32(model: nn.Module, selectors: Sequence[Selector]) -> list[RemovableHandle]:
    """Run the selected modules outside autocast until the handles are removed."""
    handles = []
    selected = select_modules("fp32_modules", model, selectors)
    gathered_as = gathered_dtypes(model) if selected else {}
    for name, module in selected.items():
        if any(gathered_as.get(parameter) in _HALVES for parameter in module.parameters()):
            raise ValueError(
                f"`fp32_modules` selects {name!r}, whose weights FSDP2 gathers in half precision. "
                "Call `fully_shard` on that module first, with no `mp_policy`, or leave it out."
            )
        if any(parameter.dtype in _HALVES for parameter in module.parameters()):
            raise ValueError(
                f"`fp32_modules` selects {name!r}, whose weights are in half precision. Call "
                "`.float()` on that module, or leave it out."
            )
        pause = _AutocastPause()
        handles += [
            module.register_forward_pre_hook(pause.enter, with_kwargs=True, prepend=True),
            module.register_forward_hook(pause.leave, always_call=True),
        ]
    return handles


class _AutocastPause:
    """An object rather than closures, so that a hooked model can still be copied and pickled."""

    def __init__(self) -> None:
        # Both, because the model may move to the accelerator later.
        devices = torch.device("cpu"), torch.accelerator.current_accelerator()
        self._device_types = [device.type for device in devices if device is not None]
        self._paused: list[list[str]] = []

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._paused.append(
            [each for each in self._device_types if torch.is_autocast_enabled(each)]
        )
        for device_type in self._paused[-1]:
            torch.set_autocast_enabled(device_type, False)
        return apply_to_collection((args, kwargs), Tensor, _widen, allow_frozen=True)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        for device_type in self._paused.pop() if self._paused else ():
            torch.set_autocast_enabled(device_type, True)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor
