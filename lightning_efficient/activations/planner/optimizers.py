"""The memory that an optimizer will need, from trying its class on a few small tensors."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from lightning_efficient._compat.fsdp import local
from lightning_efficient._shared.context import Footprint
from lightning_efficient._shared.optimizers import is_from_torch, new_optimizer
from lightning_efficient._shared.rewind import Snapshot
from lightning_efficient._shared.trees import leaves
from lightning_efficient.activations.failures import unless_it_always_fails
from lightning_efficient.activations.planner.guard import without_other_ranks
from lightning_efficient.activations.planner.measure import measure_call

_SHAPE = 128, 128  # large enough for 8-bit optimizers to quantize their state


class _Rates(NamedTuple):
    """Bytes for each byte of all parameters, of the largest, and of the second largest."""

    state: float
    temporaries: tuple[float, float, float]


def optimizer_footprint(
    optimizers: Sequence[Optimizer], device: torch.device, *, tries_any: bool
) -> Footprint:
    """The state and the temporaries on this device.

    Args:
        tries_any: Run the code of other classes than torch's too, and take what cannot be run for
            AdamW. Otherwise a class counts as its base among torch's, or not at all.
    """
    lasting, temporaries = 0.0, [0.0]
    for optimizer in optimizers:
        kinds: tuple[Any, ...] = tuple(
            kind
            for kind in type(optimizer).__mro__
            if issubclass(kind, Optimizer) and kind is not Optimizer
            if tries_any or is_from_torch(kind)
        )
        for group in optimizer.param_groups:
            trained = [p for p in group["params"] if p.requires_grad and p.device == device]
            if not trained:
                continue
            settings = tuple(item for item in group.items() if _is_plain_setting(item[1]))
            rates = _rates(kinds, settings, trained[0].dtype, device)
            if rates is None and tries_any:
                rates = _rates((AdamW,), (), trained[0].dtype, device)
            if rates is None:
                continue
            sizes = sorted((local(parameter).nbytes for parameter in trained), reverse=True)
            lasting += rates.state * sum(sizes)
            amounts = sum(sizes), sizes[0], sum(sizes[1:2])
            temporaries.append(sum(a * b for a, b in zip(rates.temporaries, amounts, strict=True)))
    existing = bytes_on(device, [dict(getattr(each, "state", {})).values() for each in optimizers])
    return Footprint(max(int(lasting), existing), existing, in_step=int(max(temporaries)))


def bytes_on(device: torch.device, collections: Iterable[Iterable[Any]]) -> int:
    """The size of the dense tensors in these collections, or of their shards, on the device."""
    found = {id(leaf): leaf for each in collections for leaf in leaves(list(each))}
    tensors = (local(leaf) for leaf in found.values() if isinstance(leaf, Tensor))
    return sum(t.nbytes for t in tensors if t.device == device and t.layout is torch.strided)


def _is_plain_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain_setting, value))
    return value is None or isinstance(value, bool | int | float | str | torch.dtype)


@functools.lru_cache(maxsize=64)
def _rates(
    kinds: tuple[type[Optimizer], ...],
    settings: tuple[tuple[str, Any], ...],
    dtype: torch.dtype,
    device: torch.device,
) -> _Rates | None:
    if torch.optim.LBFGS in kinds:  # its history takes many steps to fill
        return _Rates(2 * dict(settings)["history_size"] + 2, (4, 0, 0))

    def rates_of(kind: type[Optimizer]) -> _Rates:
        (state, one), (_, two), (_, three) = (
            _try(kind, dict(settings), count, dtype, device) for count in (1, 2, 3)
        )
        each = max(three - two, 0)
        return _Rates(state, (each, max(one - each, 0), max(two - one - each, 0)))

    # A subclass whose constructor differs may well step like its base.
    with warnings.catch_warnings(action="ignore"):
        tried = (unless_it_always_fails(functools.partial(rates_of, kind)) for kind in kinds)
        return next(filter(None, tried), None)


def _try(
    kind: Any, settings: Mapping[str, Any], count: int, dtype: torch.dtype, device: torch.device
) -> tuple[float, float]:
    """The state and the temporaries of a step on ``count`` parameters, in sizes of one."""
    weights = [nn.Parameter(torch.ones(_SHAPE, dtype=dtype, device=device)) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.eye(*_SHAPE, dtype=dtype, device=device)
    optimizer = new_optimizer(kind, settings, weights)
    with Snapshot([weights]).rewound(), without_other_ranks():  # it may draw random numbers
        optimizer.step()
        temporaries = measure_call(optimizer.step, device)
    size = weights[0].nbytes
    # Rounded, because the scalars that go with each tensor do not grow with it.
    return round(bytes_on(device, [optimizer.state.values()]) / size, 2), round(
        temporaries / size, 1
    )
