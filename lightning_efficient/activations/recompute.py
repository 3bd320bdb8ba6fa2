"""One call of a block: its forward pass now, and the same pass again when backward asks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_efficient import _private
from lightning_efficient.activations.selective import KeptResults
from lightning_efficient.activations.state import HeldTensor, Snapshot, is_plain, is_small
from lightning_efficient.activations.structures import is_cache, is_record, map_leaves


class _Nesting(threading.local):
    inside_block = False


nesting = _Nesting()


class Recomputation:
    """``torch.utils.checkpoint`` with the block's state and arguments rewound for the second run.

    torch rewinds its own random state and autocast, and stops as soon as backward has what it
    needs. ``copy_inputs`` allows for a block that changes its inputs in place.
    """

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        kept: KeptResults | None,
        *,
        copy_inputs: bool,
    ) -> None:
        self.changed_inputs = False
        self._module = module
        self._forward = forward
        self._kept = kept
        self._copy_inputs = copy_inputs
        self._first_arguments: tuple[Any, Any] | None = None
        self._inputs: list[HeldTensor] = []
        self._versions: list[tuple[Tensor, int]] = []

    @property
    def held(self) -> list[HeldTensor]:
        """The tensors that this call keeps alive until its backward pass is over."""
        return [*self._inputs, *self._state.tensors]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        originals: list[Tensor] = []
        modules = [self._module]
        caches = [
            value for value in (*args, *kwargs.values()) if is_cache(value) and is_record(value)
        ]

        def hold(leaf: Any, *, cached: bool = False) -> Any:
            if isinstance(leaf, nn.Module):
                modules.append(leaf)
            if not isinstance(leaf, Tensor):
                return leaf
            copied = is_plain(leaf) and (is_small(leaf) if cached else self._copy_inputs)
            description = f"An input of {type(self._module).__name__}"
            originals.append(leaf)
            self._inputs.append(HeldTensor(leaf, description, copied=copied))
            return self._inputs[-1]

        copies: dict[int, Any] = {}
        map_leaves(caches, lambda leaf: hold(leaf, cached=True), copies)
        in_caches = len(originals)
        self._arguments = map_leaves((args, kwargs), hold, copies)
        self._state = Snapshot(dict.fromkeys(m for root in modules for m in root.modules()))
        versions = [_private.version(tensor) for tensor in originals]

        # torch rewinds the random state of the devices that it finds among the arguments.
        devices = {tensor.device for tensor in (*originals, *self._state.parameters)}
        markers = [torch.empty(0, device=device) for device in devices if device.type != "cpu"]
        self._first_arguments = args, kwargs
        output = checkpoint(self._run_either, *markers, use_reentrant=False)

        for index in range(in_caches, len(originals)):
            if _private.version(originals[index]) != versions[index]:
                self.changed_inputs = True
            elif self._inputs[index].copied:
                self._inputs[index].share(originals[index])
        for cache in caches:
            # An encoder-decoder model's cache consists of two.
            for part in (cache, *filter(is_cache, vars(cache).values())):
                _release_other_layers(part, copies)
        self._state.drop_unchanged()
        self._versions = [(weight, _private.version(weight)) for weight in self._state.parameters]
        if self._kept is not None:
            self._kept.finish_forward(output)
        return output

    def run_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _inside_block(), self._kept or nullcontext():
            return self._forward(*args, **kwargs)

    def run_again(self) -> None:
        if any(_private.version(weight) != version for weight, version in self._versions):
            raise RuntimeError(
                f"A parameter of {type(self._module).__name__} was changed in place between the "
                "forward and the backward pass, so the block cannot be recomputed. Step the "
                "optimizer after the last backward pass that uses this forward pass."
            )
        args, kwargs = map_leaves(
            self._arguments, lambda leaf: leaf.restore() if isinstance(leaf, HeldTensor) else leaf
        )
        if self._kept is not None:
            self._kept.start_recomputation()
        with self._state.rewound(), _inside_block(), self._kept or nullcontext():
            self._forward(*args, **kwargs)

    def _run_either(self, *markers: Tensor) -> Any:
        arguments, self._first_arguments = self._first_arguments, None
        return self.run_again() if arguments is None else self.run_forward(*arguments)


@contextmanager
def _inside_block() -> Iterator[None]:
    before, nesting.inside_block = nesting.inside_block, True
    try:
        yield
    finally:
        nesting.inside_block = before


def _release_other_layers(cache: object, copies: dict[int, Any]) -> None:
    """A block that writes its own layer of a key-value cache needs only the others' shapes.

    Their contents would outweigh the block's input. A block that did read them would get meta
    tensors, and fail loudly.
    """
    layers = [layer for layer in getattr(cache, "layers", ()) if is_cache(layer)]
    others = [copies[id(layer)] for layer in layers if _is_as_recorded(layer, copies)]
    if len(others) < len(layers):
        for field in (field for layer in others for field in vars(layer).values()):
            if isinstance(field, HeldTensor) and field.value.ndim > 1:
                field.share(field.value.to("meta"))


def _is_as_recorded(layer: object, copies: dict[int, Any]) -> bool:
    return id(layer) in copies and all(
        id(field) in copies and copies[id(field)] is vars(copies[id(layer)]).get(name)
        for name, field in vars(layer).items()
        if isinstance(field, Tensor)
    )
