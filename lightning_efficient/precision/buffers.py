"""Undoing what the forward passes of a skipped step did to a model's buffers."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._compat.torch_ops import largest_magnitudes
from lightning_efficient._shared.context import Footprint
from lightning_efficient._shared.hooks import WeakHook
from lightning_efficient._shared.saved_state import Expected

# Rolling back on the device copies every buffer on every step. Beyond this many bytes, that costs
# more than waiting to learn whether the step was skipped.
_LARGEST_DEVICE_ROLLBACK = 2**26


class _Buffer(NamedTuple):
    live: Tensor
    saved: Tensor
    persistent: bool


class BufferSnapshot:
    """The buffers as a window found them. One overflow would leave BatchNorm's NaN for good.

    A buffer that is not persistent is a cache, often paired with plain attributes that cannot be
    rolled back. It is restored only if it is no longer finite.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saved: dict[str, Tensor] = {}
        self._is_open = self._had_backward = False
        self._take()  # allocates now, so that no measurement of a step counts the copy

    def watch(self, wrapper: nn.Module) -> list[RemovableHandle]:
        """Open a window on any call of ``wrapper``, for forward passes that nobody announces."""
        if not self._saved:
            return []
        return [
            wrapper.register_forward_pre_hook(WeakHook(self.before_forward)),
            self._model.register_load_state_dict_post_hook(WeakHook(self._after_loading)),
        ]

    def before_forward(self) -> None:
        """Copy the buffers if this is a window's first forward pass, and not validation."""
        if not self._is_open and (self._model.training or torch.is_grad_enabled()):
            self._take()
            self._is_open = True

    def before_backward(self) -> None:
        """Note that the window holds a gradient."""
        self._had_backward = True

    def end_window(self, skipped: bool | Tensor, dropped_batch: bool) -> None:
        """Roll back after a skip, and repair what a batch without a backward pass made non-finite.

        ``skipped`` may be a flag on the device, which is then never read.
        """
        if not self._is_open:
            if skipped is True and self._saved:
                warnings.warn(
                    "A step was skipped, but its forward passes were not seen, so the model's "
                    "buffers keep their effect. Run them inside `scaler.autocast()`.",
                    stacklevel=3,
                )
        elif skipped is True or dropped_batch or not self._had_backward:
            self._restore(skipped=bool(skipped))
        elif isinstance(skipped, Tensor):
            self._restore_if(skipped)
        self._is_open = self._had_backward = False

    def footprint(self) -> Footprint:
        """The copies, which exist from the start."""
        size = sum(saved.nbytes for saved in self._saved.values())
        return Footprint(lasting=size, existing=size)

    def is_small(self) -> bool:
        """Whether a rollback on the device is cheap enough for every step."""
        return self.footprint().lasting <= _LARGEST_DEVICE_ROLLBACK

    def state_dict(self) -> dict[str, Tensor] | None:
        """What a skip would leave in each buffer, or None between windows."""
        if not self._is_open:
            return None
        restorable = self._restorable()
        changed = {name: live for name, (live, _) in self._live().items() if name not in restorable}
        return {name: buffer.clone() for name, buffer in (self._saved | changed).items()}

    def entries(self) -> dict[str, Expected]:
        """What a saved state must hold. Caches change shape, and version 1 left flags out."""
        return {
            name: live.shape
            for name, (live, persistent) in self._live().items()
            if persistent and live.dtype != torch.bool
        }

    def load_state_dict(self, state: Mapping[str, Tensor] | None) -> None:
        """Continue the window that a checkpoint was saved in, if any."""
        self._is_open = self._had_backward = state is not None
        if state is not None:
            self._saved = {name: buffer.clone() for name, buffer in state.items()}

    def close(self) -> None:
        """Free the device. The copies of an open window stay on the host, for a save."""
        self._saved = {name: each.cpu() for name, each in self._saved.items() if self._is_open}

    def _take(self) -> None:
        """Copy the buffers, with one launch for each dtype."""
        earlier, self._saved = self._saved, {}
        buffers = {name: live for name, (live, _) in self._live().items()}
        for name, live in buffers.items():
            if (saved := earlier.get(name)) is None or _kind(saved) != _kind(live):
                # Not an inference tensor, which could not be written in training.
                with torch.inference_mode(False):
                    saved = torch.empty_like(live)
            self._saved[name] = saved
        torch_ops.copy_all(list(self._saved.values()), list(buffers.values()))

    def _restore(self, *, skipped: bool) -> None:
        """Restore the buffers that are not finite and, if the step was skipped, the persistent."""
        chosen = [
            each
            for each in self._restorable().values()
            if (skipped and each.persistent) or not each.live.isfinite().all()
        ]
        torch_ops.copy_all([each.live for each in chosen], [each.saved for each in chosen])

    def _restore_if(self, skipped: Tensor) -> None:
        """Restore after a skipped step, without reading the flag from the device."""
        groups = defaultdict(list)
        for each in self._restorable().values() if self._saved else ():
            groups[each.live.device, each.live.dtype, each.persistent].append(each)
        for (device, _, persistent), buffers in groups.items():
            live, saved, _ = zip(*buffers, strict=True)
            sizes, undo = [each.numel() for each in live], skipped.to(device)
            if not persistent:
                finite = largest_magnitudes(live, device).isfinite()
                repeats = torch.tensor(sizes, device="cpu").to(device, non_blocking=True)
                undo = undo & ~finite.repeat_interleave(repeats, output_size=sum(sizes))
            parts = torch.where(undo, _joined(saved), _joined(live)).split(sizes)
            torch_ops.copy_all(live, list(map(Tensor.view_as, parts, live)))

    def _after_loading(self) -> None:
        """A trial forward pass before the weights were loaded was no window's first."""
        self._is_open &= self._had_backward

    def _restorable(self) -> dict[str, _Buffer]:
        return {
            name: _Buffer(live, saved.to(live), persistent)
            for name, (live, persistent) in self._live().items()
            if (saved := self._saved.get(name)) is not None and saved.shape == live.shape
        }

    def _live(self) -> dict[str, tuple[Tensor, bool]]:
        found: dict[int, tuple[str, Tensor, bool]] = {}
        for name, buffer, persistent in torch_wrappers.named_buffers(self._model):
            is_restored = persistent or buffer.is_floating_point() or buffer.is_complex()
            if is_restored and _is_writable(buffer):
                found.setdefault(id(buffer), (name, buffer, persistent))
        # Through `data`, because a retained graph may still hold a buffer that is restored.
        return {name: (buffer.data, persistent) for name, buffer, persistent in found.values()}


def _is_writable(buffer: Tensor) -> bool:
    """No forward pass can have changed an expanded view or an inference tensor in place."""
    return (
        buffer.layout == torch.strided
        and not nn.parameter.is_lazy(buffer)
        and buffer.numel() > 0
        and 0 not in buffer.stride()
        and not buffer.is_inference()
    )


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _joined(tensors: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
