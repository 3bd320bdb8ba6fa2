"""The calls that need no whole logits: they move rows, act on each, or reduce each.

Each function returns None for a form of the call that it does not cover.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_efficient._shared.tensors import is_plain, tensors_in
from lightning_efficient.activations.logits.chunks import Reduce, Reduction
from lightning_efficient.activations.logits.formula import Call, Formula, RowWise
from lightning_efficient.activations.logits.lineage import Family

_MOVES = frozenset(
    """
    view reshape flatten unflatten squeeze unsqueeze transpose swapaxes permute movedim t T mT
    narrow select __getitem__ chunk split unbind
    """.split()  # noqa: SIM905
)
_ENTRYWISE = frozenset(
    """
    add sub mul div true_divide neg pow square exp log tanh sigmoid clamp clip __rsub__ __rdiv__
    float double half bfloat16 to type contiguous clone detach
    """.split()  # noqa: SIM905
)
_ALONG_CLASSES = {"log_softmax": 1, "softmax": 1}
REDUCTIONS = {
    **dict.fromkeys(["logsumexp", "sum", "mean", "amax", "max", "argmax", "gather"], 1),
    **dict.fromkeys(["take_along_dim", "topk", "cross_entropy", "nll_loss"], 2),
}
"""Each with the position of its ``dim``, if it has one."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a formula, laid out as a tensor.

    Attributes:
        numbers: Has the tensor's shape without its classes, and says which row lies where.
        axis: The dimension of the classes.
    """

    formula: Formula
    numbers: Tensor
    axis: int
    classes: int
    dtype: torch.dtype
    has_gradient: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's."""
        return *self.numbers.shape[: self.axis], self.classes, *self.numbers.shape[self.axis :]

    def unflattened(self, values: Tensor) -> Tensor:
        """From one number or one vector for each row, in the order of ``numbers``."""
        if values.ndim == 1:
            return values.view(self.numbers.shape)
        return values.reshape(*self.numbers.shape, -1).movedim(-1, self.axis)


class Derived(NamedTuple):
    """The rows that a call gives, and how to make it in earnest, with ``Rows`` for the logits."""

    result: Rows | list[Rows]
    call: Call
    args: Sequence[Any]
    kwargs: dict[str, Any]


def derived(name: str, call: Call, args: list[Any], kwargs: dict[str, Any]) -> Derived | None:
    """For a call whose result is logits again."""
    if not (args and (name in _MOVES or name in _ENTRYWISE or name in _ALONG_CLASSES)):
        return None
    others = list(tensors_in((args, *kwargs.values())))
    most = max((x.numbers.numel() + x.classes for x in args if isinstance(x, Rows)), default=0)
    if "out" in kwargs or not all(is_plain(x) and x.numel() <= most for x in others):
        return None
    args, kwargs = list(map(_copied, args)), {key: _copied(x) for key, x in kwargs.items()}
    try:
        result = (_moved if name in _MOVES else _row_wise)(name, call, args, kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError):  # the real call will say why
        return None
    return Derived(result, call, args, kwargs) if result else None


def picks_classes(rows: Any, keys: Any) -> bool:
    """Whether an index is like that in ``logits[torch.arange(n), labels]``."""
    if not (isinstance(rows, Rows) and type(keys) is tuple and len(keys) == rows.axis + 1 > 1):
        return False
    is_last = rows.axis == rows.numbers.ndim
    return is_last and all(type(key) is Tensor and key.dtype == torch.int64 for key in keys)


def reduced(name: str, call: Call, args: list[Any], kwargs: dict[str, Any], family: Family) -> Any:
    """For a call that leaves a few numbers of each row."""
    if not (args and isinstance(rows := args[0], Rows)) or "out" in kwargs:
        return None
    others = [*args[1:], *kwargs.values()]
    if any(isinstance(x, Rows) or getattr(x, "requires_grad", False) for x in others):
        return None
    has_graph = rows.has_gradient and torch.is_grad_enabled() and name != "argmax"

    def run(reduce: Reduce, *, is_summed: bool = False) -> list[Tensor]:
        # Each holds a gradient of the weights from now on, so a loop of losses must not.
        is_summed &= not family.has_gradient and rows.numbers.numel() >= family.width
        family.has_gradient |= has_graph
        reduction = Reduction(rows.formula, rows.numbers.flatten(), reduce, family.watch)
        return reduction.run(has_graph=has_graph, is_summed=is_summed)

    if name in ("cross_entropy", "nll_loss"):
        return _loss(call, rows, args[1], kwargs, run)
    if name == "topk" and len(args) < 3:
        kwargs = {"dim": -1} | kwargs
    if (last := _along_last(REDUCTIONS[name], args, kwargs)) is None:
        return None
    tensors = [each for each in others if isinstance(each, Tensor)]  # the classes to gather
    if any(_without(each.shape, rows.axis) != rows.numbers.shape for each in tensors):
        return None
    flat = {id(x): x.movedim(rows.axis, -1).flatten(0, -2).clone() for x in tensors if x.ndim > 1}
    if len(flat) < len(tensors):
        return None
    kinds: list[type] = []

    def reduce(chunk: Tensor, place: slice) -> Sequence[Tensor]:
        def own(each: Any) -> Any:
            return flat[id(each)][place] if isinstance(each, Tensor) else each

        result = call(chunk, *map(own, last[0][1:]), **{k: own(x) for k, x in last[1].items()})
        kinds.append(type(result))
        return result if isinstance(result, tuple) else [result]

    results = [rows.unflattened(each) for each in run(reduce)]
    return kinds[0](results) if len(results) > 1 else results[0]


def _loss(call: Call, rows: Rows, target: Tensor, kwargs: dict[str, Any], run: Any) -> Any:
    reduction, ignored = kwargs["reduction"], kwargs["ignore_index"]
    is_usual = kwargs["size_average"] is None and kwargs["reduce"] is None
    is_usual &= reduction in ("none", "mean", "sum") and not target.is_floating_point()
    if not is_usual or rows.axis != 1 or target.shape != rows.numbers.shape:
        return None
    labels, weights = target.flatten().clone(), _copied(kwargs["weight"])
    options = kwargs | {"reduction": "none", "weight": weights}
    (losses,) = run(
        lambda chunk, place: [call(chunk, labels[place], **options)], is_summed=reduction != "none"
    )
    if reduction == "none":
        return losses.view(target.shape)
    counts = labels != ignored
    if weights is not None and reduction == "mean":
        return losses.where(counts, 0).sum() / (weights[labels.where(counts, 0)] * counts).sum()
    # Through torch's own kernel, so that the graph shows which labels the loss counted.
    marks = torch.where(counts, int(ignored == 0), ignored)
    scores = -losses[:, None].expand(-1, 2)
    return F.nll_loss(scores, marks, ignore_index=ignored, reduction=reduction)


def _moved(name: str, call: Call, args: list[Any], kwargs: dict[str, Any]) -> Rows | list[Rows]:
    """Make the call on the rows' numbers, in a view that repeats each for all classes."""
    rows, others = args[0], args[1:]
    if not (rows.has_gradient and torch.is_grad_enabled()):
        detached = RowWise(Call(Tensor.detach, rows.numbers.device), (rows.formula,), {})
        rows = replace(rows, formula=detached, has_gradient=False)
    keys = others[0] if others and isinstance(others[0], tuple) else others
    if name == "__getitem__" and any(isinstance(key, Tensor | list) for key in keys):
        # That would copy the repeats. On the numbers alone it fails if it reaches the classes.
        if rows.axis != rows.numbers.ndim or any(key is ... for key in keys):
            return []
        is_all = isinstance(keys[-1], slice) and keys[-1] == slice(None)
        numbers = rows.numbers[tuple(keys[:-1] if is_all else keys)]
        return replace(rows, numbers=numbers, axis=numbers.ndim) if numbers.numel() else []
    repeated = rows.numbers.contiguous().unsqueeze(rows.axis).expand(rows.shape)
    if name in ("reshape", "flatten"):  # which copy where a view fails
        shape = call(torch.empty(rows.shape, device="meta"), *others, **kwargs).shape
        result = repeated.view(shape)
    else:
        result = call(repeated, *others, **kwargs)
    found = []
    for each in result if isinstance(result, tuple) else [result]:
        layout = list(zip(each.shape, each.stride(), strict=True))
        if not each.numel() or each.dtype != repeated.dtype:
            return []
        axis = layout.index((rows.classes, 0))
        found.append(replace(rows, numbers=each.select(axis, 0), axis=axis))
    return found if isinstance(result, tuple) else found[0]


def _row_wise(name: str, call: Call, args: list[Any], kwargs: dict[str, Any]) -> Rows | None:
    first, *others = [each for each in (*args, *kwargs.values()) if isinstance(each, Rows)]
    for each in others:
        if (each.shape, each.axis) != (first.shape, first.axis):
            return None
        if not each.numbers.equal(first.numbers):
            return None
    if name in _ALONG_CLASSES:
        if (last := _along_last(_ALONG_CLASSES[name], args, kwargs)) is None:
            return None
        args, kwargs = last

    def shared(each: Any) -> Any:
        """A tensor must be the same for all rows."""
        if not (isinstance(each, Tensor) and each.ndim):
            return each
        is_by_class = first.axis == first.numbers.ndim and each.shape[-1] == each.numel()
        if each.ndim > len(first.shape) or not (is_by_class or each.numel() == 1):
            raise ValueError
        return each.flatten()

    def applied(function: Any, change: Any) -> Any:
        own = {key: change(x) if isinstance(x, Rows) else shared(x) for key, x in kwargs.items()}
        return function([change(x) if isinstance(x, Rows) else shared(x) for x in args], own)

    @functools.cache
    def no_rows(each: Rows) -> Tensor:
        empty = each.numbers.new_empty((0, each.classes), dtype=each.dtype)
        return empty.requires_grad_(each.has_gradient)

    probe = applied(lambda args, kwargs: call(*args, **kwargs), no_rows)
    is_dense = first.axis == first.numbers.ndim and first.numbers.is_contiguous()
    if probe is no_rows(first) and (is_dense or name != "contiguous"):
        return first  # as `float` leaves a float
    if not isinstance(probe, Tensor) or not probe.is_floating_point():
        return None
    if probe.device != first.numbers.device:
        return None
    formula = applied(lambda args, kwargs: RowWise(call, tuple(args), kwargs), lambda x: x.formula)
    return replace(first, formula=formula, dtype=probe.dtype, has_gradient=probe.requires_grad)


def _along_last(
    position: int, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments for a chunk, if the call acts along the classes."""
    rows, is_positional = args[0], len(args) > position
    dim = args[position] if is_positional else kwargs.get("dim")
    if type(dim) is not int or dim not in (rows.axis, rows.axis - len(rows.shape)):
        return None
    if is_positional:
        return [*args[:position], -1, *args[position + 1 :]], kwargs
    return args, kwargs | {"dim": -1}


def _copied(value: Any) -> Any:
    """The step may change a tensor before the call is made in earnest."""
    if type(value) is tuple:
        return tuple(map(_copied, value))
    return value.clone() if isinstance(value, Tensor) else value


def _without(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return *shape[:axis], *shape[axis + 1 :]
