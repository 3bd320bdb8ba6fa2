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

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.torch_ops import name_of
from lightning_efficient._shared.generators import Accessor, generator_of
from lightning_efficient._shared.tensors import checksum, is_plain, tensors_in
from lightning_efficient._shared.trees import leaves

OperatorKey: TypeAlias = tuple[str, int]
"""An operator's name, and how many of that name the block ran before it."""


@dataclass
class _Kept:
    result: Any
    shapes: list[torch.Size]
    storages: set[int]
    random_state: Tensor | None
    checksum: Tensor | None


class KeptResults(torch_ops.DispatchMode):
    """A context for the forward pass, which it records, and for each recomputation.

    ``verify`` looks for changes that bypass the dispatcher, as Triton kernels' do, and takes the
    operators concerned out of ``keys`` for good.
    """

    supports_higher_order_operators = True

    def __init__(self, keys: set[OperatorKey], *, verify: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keys = keys
        self._verify = verify
        self._kept: dict[OperatorKey, _Kept] = {}
        self._seen: Counter[str] = Counter()
        self._recording = True

    def finish_forward(self, output: Any) -> None:
        """Stop recording, and let go of results that have changed or still may."""
        self._recording = False
        for leaf in leaves(output):  # the caller is free to change these in place
            self._forget(leaf)
        for key, kept in list(self._kept.items()):
            if kept.checksum is not None and not kept.checksum.equal(
                checksum(next(tensors_in(kept.result)))
            ):
                self._keys.discard(key)
                del self._kept[key]
            kept.checksum = None

    def start_recomputation(self) -> None:
        """Count the operators from the start again."""
        self._seen.clear()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        key = name, self._seen[name]
        self._seen[name] += 1
        if self._recording:
            for tensor in tensors_in(torch_ops.written_arguments(func, args, kwargs)):
                self._forget(tensor)
        elif (kept := self._kept.pop(key, None)) is not None:
            if kept.shapes == _shapes(args):
                if kept.random_state is not None:
                    _generator(args).set(kept.random_state)
                return kept.result
            self._kept.clear()
        if not (self._recording and key in self._keys):
            return func(*args, **kwargs)
        # Libraries such as flash-attn do not tag the operators that draw random numbers.
        may_draw = "::" in name or torch.Tag.nondeterministic_seeded in func.tags
        before = _generator(args).get() if may_draw else None
        result = func(*args, **kwargs)
        if all(map(is_plain, tensors_in(result))):
            self._keep(key, args, result, before)
        return result

    def _keep(
        self, key: OperatorKey, args: Sequence[Any], result: Any, before: Tensor | None
    ) -> None:
        # Attention with dropout draws random numbers, which later operators must not draw again.
        has_drawn = before is not None and not before.equal(_generator(args).get())
        self._kept[key] = _Kept(
            torch_ops.map_tensors(Tensor.detach, result),
            _shapes(args),
            {id(tensor.untyped_storage()) for tensor in tensors_in(result)},
            _generator(args).get() if has_drawn else None,
            checksum(next(tensors_in(result))) if self._verify else None,
        )

    def _forget(self, value: object) -> None:
        if isinstance(value, Tensor) and is_plain(value):
            storage = id(value.untyped_storage())
            for key in [key for key, kept in self._kept.items() if storage in kept.storages]:
                del self._kept[key]


def _generator(args: Sequence[Any]) -> Accessor:
    return generator_of(next(tensors_in(args)).device)


def _shapes(args: Sequence[Any]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(args)]
