"""A tensor that stands for the logits. Calls that it can put off or run in chunks never build it.

Any other call gets the real logits, so every result is exact and only the saving varies.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_efficient._compat import fsdp, torch_ops
from lightning_efficient._shared.tensors import tensors_in
from lightning_efficient.activations.logits import calls
from lightning_efficient.activations.logits.calls import Rows
from lightning_efficient.activations.logits.formula import Call, leaves_of, whole_rows
from lightning_efficient.activations.logits.lineage import Member

# What a tensor tells without its values.
_DESCRIPTIONS = frozenset(
    """
    shape dtype device ndim layout requires_grad grad_fn is_leaf is_cpu is_cuda is_meta
    is_nested is_sparse is_quantized nbytes itemsize _base _version size dim ndimension numel
    nelement __len__ element_size is_floating_point is_complex is_inference
    """.split()  # noqa: SIM905
)


class GradientPassedBy(RuntimeError):
    """The step asks for the gradient of logits that a loss has already gone around."""

    def __init__(self) -> None:
        super().__init__(
            "The step asks for the gradient of its logits after the loss, which `memory_budget` "
            "computed in chunks, without them. Ask on every step or before the loss."
        )


class _Use(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Logits(Tensor):
    """It has a place in the graph too, for what takes it unseen, as an autograd function does."""

    rows: Rows
    member: Member

    @staticmethod
    def standing_for(rows: Rows, member: Member) -> Tensor:
        """The tensor that ``member`` builds, and whose rows are these."""
        if rows.has_gradient:
            result: Tensor = _Standing.apply(rows, member, *leaves_of(rows.formula))  # type: ignore[no-untyped-call]
            return result
        return _blank(rows, member)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.member.built("pickle").__reduce_ex__(protocol)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        use, name = _Use(func, args, kwargs or {}), _name_of(func)
        given = [x for x in tensors_in((args, *use.kwargs.values())) if isinstance(x, Logits)]
        if given and all(each.member.value is None for each in given):
            if name in _DESCRIPTIONS:
                with torch_ops.without_subclass_functions():
                    return func(*args, **use.kwargs)
            if name == "register_hook" and fsdp.is_pre_backward_hook(args[1]):
                return _run_before_backward(given[0], args[1])
            if may_defer() and (result := _put_off(name, use, given)) is not None:
                return result
        return _on_real_logits(name, use, given)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only torch's own C++ gets here, which has already dealt with the graph."""

        def values(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Logits):
                return tensor
            if (built := tensor.member.value) is not None:
                return built.detach()
            rows = tensor.rows
            return rows.unflattened(whole_rows(rows.formula, rows.numbers.flatten()))

        with torch.no_grad():
            args, kwargs = torch_ops.map_tensors(values, (args, kwargs or {}))
        return func(*args, **kwargs)


def may_defer() -> bool:
    """A checkpoint must repeat what it saved, and an autograd function rewires what it returns."""
    return not (
        torch_ops.has_saved_tensor_hooks()
        or torch_ops.in_autograd_function()
        or torch_ops.in_function_transform()
    )


def _put_off(name: str, use: _Use, given: Sequence[Logits]) -> Any:
    """The call's result, without the logits. None if that cannot be had."""
    known = {id(each): each.rows for each in given}
    args = [known.get(id(each), each) for each in use.args]
    kwargs = {key: known.get(id(each), each) for key, each in use.kwargs.items()}
    family, device = given[0].member.family, given[0].rows.numbers.device
    if name == "__getitem__" and calls.picks_classes(*args):
        *rows, classes = torch.broadcast_tensors(*use.args[1])
        classes = classes.where(classes >= 0, classes + given[0].shape[-1]).to(device)
        return given[0][tuple(rows)].gather(-1, classes[..., None])[..., 0]
    if name in calls.REDUCTIONS:
        result = calls.reduced(name, Call(use.function, device), args, kwargs, family)
        family.is_reduced |= result is not None
        return result
    if (found := calls.derived(name, Call(use.function, device), args, kwargs)) is None:
        return None
    parents = [each.member for each in given]
    places = {id(each.rows): place for place, each in enumerate(given)}

    def make(part: int | None, *values: Tensor) -> Tensor:
        def real(each: Any) -> Any:
            return values[places[id(each)]] if isinstance(each, Rows) else each

        own = found.call(*map(real, found.args), **{k: real(x) for k, x in found.kwargs.items()})
        result: Tensor = own if part is None else own[part]
        return result

    def stand_in(part: int | None, rows: Rows) -> Tensor:
        return Logits.standing_for(rows, Member(family, partial(make, part), parents))

    if isinstance(found.result, Rows):
        return given[0] if found.result is given[0].rows else stand_in(None, found.result)
    return tuple(stand_in(*each) for each in enumerate(found.result))


def _on_real_logits(name: str, use: _Use, given: Sequence[Logits]) -> Any:
    watched = tensors_in(use.args[1]) if use.function is torch.autograd.grad else ()
    for each in given if name in ("register_hook", "retain_grad") else watched:
        if isinstance(each, Logits) and each.member.family.has_gradient:
            raise GradientPassedBy

    def real(tensor: Tensor) -> Tensor:
        return tensor.member.built(name) if isinstance(tensor, Logits) else tensor

    args, kwargs = torch_ops.map_tensors(real, (use.args, use.kwargs))
    before = torch_ops.versions(built := list(map(real, given)))
    result = use.function(*args, **kwargs)
    if torch.is_grad_enabled() and before != torch_ops.versions(built):
        for each in given:
            each.member.family.is_written = True
    return result


def _run_before_backward(logits: Logits, hook: Callable[[Tensor], Any]) -> None:
    """FSDP2 gathers a unit in a hook on its outputs. All gradients pass the leaves, chunked or not.

    The hooks keep the order that they would have had, as they do on a rank with whole logits.
    """

    def run(hooks: dict[int, list[Callable[[Tensor], Any]]], gradient: Tensor) -> None:
        for each in itertools.chain.from_iterable(reversed(hooks.values())):
            each(gradient)

    for leaf in leaves_of(logits.rows.formula):
        if not (hooks := vars(leaf).setdefault("before_backward", {})):
            leaf.register_hook(partial(run, hooks))
        hooks.setdefault(logits.member.number, []).append(hook)


def _name_of(function: Any) -> str:
    """That of a property, for its getter."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _blank(rows: Rows, member: Member) -> Tensor:
    blank: Logits = torch_ops.without_storage(Logits, rows.shape, rows.dtype, rows.numbers.device)
    blank.rows, blank.member = rows, member
    return blank


class _Standing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Rows, member: Member, *leaves: Tensor) -> Tensor:
        ctx.member, ctx.leaves = member, leaves
        return _blank(rows, member)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.member.family.is_written:
            raise RuntimeError(
                "The step changes its logits in place and hands them to an autograd function, "
                "which `memory_budget` cannot follow. Use the result of that change in their "
                "place, as in `logits = logits.div_(2)`."
            )
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        built = ctx.member.built("an autograd function")
        found = torch.autograd.grad(built, ctx.leaves, incoming, allow_unused=True, **options)
        return None, None, *found
