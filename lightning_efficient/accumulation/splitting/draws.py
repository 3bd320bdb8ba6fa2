"""Random operators that give every sample the same numbers, wherever it stands in its batch.

A step's randomness then cannot tell a batch from its parts. A draw that ties samples to each other,
such as a permutation, still does.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.generators import accessor_of, generator_of
from lightning_efficient._shared.tensors import is_plain


def without_dropout(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any], bool]:
    """Turn off the dropout of a fused kernel, whose mask is out of reach. Tells if there is one."""
    if (place := _place_of_dropout(operator)) is None:
        return args, kwargs, False
    if place < len(args):
        return (*args[:place], 0.0, *args[place + 1 :]), kwargs, True
    return args, kwargs | {torch_ops.argument_names(operator)[place]: 0.0}, True


def draw_alike(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Draw each row of the result from the generator's present state, and leave that as it is."""
    names = torch_ops.argument_names(operator)
    places = [place for place, each in enumerate(args) if isinstance(each, Tensor)]
    device = torch.device(kwargs.get("device") or (args[places[0]].device if places else "cpu"))
    own = next(filter(lambda x: isinstance(x, torch.Generator), (*args, *kwargs.values())), None)
    generator = accessor_of(own) or generator_of(device)
    state = generator.get()

    def draw(changes: dict[int, Any]) -> Any:
        try:
            return operator(*(changes.get(at, each) for at, each in enumerate(args)), **kwargs)
        finally:
            generator.set(state)

    result = draw({})
    if not (isinstance(result, Tensor) and is_plain(result) and result.numel() > 1):
        return result
    if "out" in kwargs or not (places or "size" in names):
        return result
    width = result.shape[-1] if result.ndim > 1 else 1
    is_mould = bool(places) and (result is args[0] or torch_ops.name_of(operator).endswith("_like"))
    if len(places) == is_mould:  # no tensor's values matter, so one row serves for all
        change = {0: args[0].new_empty(width)} if places else {names.index("size"): [width]}
        return result.copy_(draw(change))
    inputs = torch.broadcast_tensors(*(args[place] for place in places))
    if inputs[0].shape[:-1] != result.shape[:-1] or (
        result.ndim == 1 and inputs[0].shape != result.shape
    ):
        return result
    tables = [each.reshape(result.numel() // width, -1).clone() for each in inputs]
    rows = [draw(dict(zip(places, row, strict=True))) for row in zip(*tables, strict=True)]
    return result.copy_(torch.stack(rows).view(result.shape))


@functools.cache
def _place_of_dropout(operator: Any) -> int | None:
    names = torch_ops.argument_names(operator)
    wanted = {"dropout", "dropout_p", *(["p"] if "train" in names else [])}
    return next((place for place, name in enumerate(names) if name in wanted), None)
