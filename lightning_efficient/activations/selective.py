"""Keeping the results of a block's costly operators, so that a recomputation skips them.

``torch.utils.checkpoint.create_selective_checkpoint_contexts`` does the same, but it refuses a
second backward pass and results that an in-place activation changes, and it shifts the random
numbers that follow a skipped operator. Here an operator whose result is gone simply runs again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lightning_efficient import _private
from lightning_efficient.activations.operators import name_of
from lightning_efficient.activations.state import is_plain
from lightning_efficient.activations.structures import map_leaves, tensors_in

OperatorKey: TypeAlias = tuple[str, int]
"""An operator's name, and how many of that name the block ran before it."""


@dataclass
class _Kept:
    result: Any
    shapes: list[torch.Size]
    storages: set[int]
    random_state: Tensor | None
    checksum: Tensor | None


class KeptResults(_private.DispatchMode):
    """A context for the forward pass, which it records, and for each recomputation.

    ``verify`` looks for changes that bypass the dispatcher, as Triton kernels' do, and takes the
    operators concerned out of ``keys`` for good.
    """

    def __init__(self, keys: set[OperatorKey], *, verify: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keys = keys
        self._verify = verify
        self._kept: dict[OperatorKey, _Kept] = {}
        self._seen: Counter[str] = Counter()
        self._recording = True

    def finish_forward(self, output: Any) -> None:
        self._recording = False
        # The caller is free to change the block's output in place.
        map_leaves(output, self._forget)
        for key, kept in list(self._kept.items()):
            if kept.checksum is not None and not kept.checksum.equal(_checksum(kept.result)):
                self._keys.discard(key)
                del self._kept[key]
            kept.checksum = None

    def start_recomputation(self) -> None:
        if self._recording:  # the block runs a backward pass of its own, which upsets the counts
            self._recording = False
            self._kept.clear()
        self._seen.clear()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        key = name, self._seen[name]
        self._seen[name] += 1
        if self._recording:
            for tensor in tensors_in(_private.written_arguments(func, args, kwargs)):
                self._forget(tensor)
        elif (kept := self._kept.pop(key, None)) is not None:
            if kept.shapes == _shapes(args):
                if kept.random_state is not None:
                    _set_random_state(args[0].device, kept.random_state)
                return kept.result
            self._kept.clear()
        if not (self._recording and key in self._keys):
            return func(*args, **kwargs)
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        before = _random_state(args[0].device) if may_draw else None
        result = func(*args, **kwargs)
        if all(map(is_plain, tensors_in(result))):
            self._keep(key, args, result, before)
        return result

    def _keep(
        self, key: OperatorKey, args: Sequence[Any], result: Any, before: Tensor | None
    ) -> None:
        # Attention with dropout draws random numbers, which later operators must not draw again.
        has_drawn = before is not None and not before.equal(_random_state(args[0].device))
        self._kept[key] = _Kept(
            map_leaves(result, lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf),
            _shapes(args),
            {id(tensor.untyped_storage()) for tensor in tensors_in(result)},
            _random_state(args[0].device) if has_drawn else None,
            _checksum(result) if self._verify else None,
        )

    def _forget(self, value: object) -> None:
        if isinstance(value, Tensor) and is_plain(value):
            storage = id(value.untyped_storage())
            for key in [key for key, kept in self._kept.items() if storage in kept.storages]:
                del self._kept[key]


def _shapes(args: Sequence[Any]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(args)]


def _checksum(result: Any) -> Tensor:
    """Compared as bits, so that an overflow in half precision does not pass for a change."""
    return next(tensors_in(result)).sum(dim=0).flatten().view(torch.uint8)


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
