"""Holding only a block's own layer of a Hugging Face key-value cache."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.trees import Contents
from lightning_efficient.activations.tensors import HeldTensor, is_plain


def is_key_value_cache(value: Any) -> bool:
    """Whether this is such a cache, with a list of layers."""
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    return isinstance(value, cache) and type(vars(value).get("layers")) is list


def drop_other_layers(layers: list[Any], recorded: Sequence[Contents]) -> None:
    """A block that writes its own layer needs only the others' shapes.

    Their contents would outweigh the block's input. A block that did read them would get meta
    tensors, and fail loudly.
    """
    others = []
    for layer, contents in zip(layers, recorded, strict=False):
        parts = {name: part for name, part in vars(layer).items() if isinstance(part, Tensor)}
        held: Contents = {name: contents.get(name) for name in parts}
        if all(_is_unchanged(held[name], part) for name, part in parts.items()):
            others.append(held.values())
    if len(others) < len(layers):
        for tensor in (tensor for layer in others for tensor in layer if tensor.value.ndim > 1):
            tensor.share(tensor.value.to("meta"))


def _is_unchanged(held: Any, tensor: Tensor) -> bool:
    if type(held) is not HeldTensor or not is_plain(tensor):
        return False
    if held.copied or not tensor.numel():
        return held.value.shape == tensor.shape and held.value.equal(tensor)
    return held.value.is_set_to(tensor) and held.version == torch_ops.version(tensor)
