"""The loss in what a step returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def loss_in(output: Any) -> Tensor | None:
    """The loss that a step returned, alone or in a mapping, in float32 or wider.

    In half precision, the factors that follow would round, or overflow with the loss scale.
    """
    if isinstance(output, Tensor) and output.dtype is torch.float32:
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        return None
    return loss.to(torch.promote_types(loss.dtype, torch.float32))


def checked_loss(output: Any) -> Tensor:
    """The same, or an error."""
    if (loss := loss_in(output)) is None or loss.numel() != 1:
        raise TypeError(
            "The step must return a tensor of one element, a mapping with it under 'loss', or "
            f"None, got {output!r}."
        )
    return loss
