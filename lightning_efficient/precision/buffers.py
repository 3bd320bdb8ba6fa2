"""Undoing what the forward passes of a skipped step did to a model's buffers."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from lightning_efficient import _private


class BufferSnapshot:
    """One overflow would otherwise leave BatchNorm's statistics non-finite for good."""

    def __init__(self) -> None:
        self.saved: dict[str, Tensor] = {}

    @torch.no_grad()
    def take(self, model: nn.Module) -> None:
        buffers = _buffers(model)
        self.saved = {
            name: old if _alike(old := self.saved.get(name), buffer) else torch.empty_like(buffer)  # type: ignore[misc]
            for name, buffer in buffers.items()
        }
        _private.copy_all(list(self.saved.values()), list(buffers.values()))

    def restore(self, model: nn.Module) -> None:
        # Other buffers are caches, often paired with plain attributes that cannot be rolled back.
        self.repair(model, also=model.state_dict().keys())

    @torch.no_grad()
    def repair(self, model: nn.Module, also: Container[str] = ()) -> None:
        """Restore the buffers that are not finite, and those named."""
        for name, buffer in _buffers(model).items():
            saved = self.saved.get(name)
            if saved is None or saved.shape != buffer.shape:
                continue
            if name in also or not buffer.isfinite().all():
                # Through `data`, because a retained graph may still hold this buffer.
                buffer.data.copy_(saved)


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        # An expanded view cannot be written, so no forward pass has changed it.
        if buffer.layout == torch.strided
        and buffer.dtype != torch.bool
        and not nn.parameter.is_lazy(buffer)
        and 0 not in buffer.stride()
    }


def _alike(old: Tensor | None, new: Tensor) -> bool:
    return old is not None and (old.shape, old.dtype, old.device) == (
        new.shape,
        new.dtype,
        new.device,
    )
