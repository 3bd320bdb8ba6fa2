"""The private names of tensors, operators and autograd, each with its reason.

Names that are only matched as text, such as those of operators, stay where they are matched.
"""

import functools
import itertools
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.utils import flop_counter

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NARROWER = {torch.float64: torch.half, torch.int64: torch.int8}


def _class_or_stand_in(path: str) -> Any:
    """The package must import without it. ``requirements.py`` refuses whatever needs it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return type("Missing", (), {})


# None has a public name: the documented way to see every operator, backward's included, what such
# a mode receives, and what DDP's hooks receive.
if TYPE_CHECKING:
    from torch._C._distributed_c10d import GradBucket as GradBucket
    from torch._ops import OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode

    DispatchMode: TypeAlias = TorchDispatchMode
    Operator: TypeAlias = OpOverload
else:
    DispatchMode = _class_or_stand_in("torch.utils._python_dispatch:TorchDispatchMode")
    Operator = _class_or_stand_in("torch._ops:OpOverload")
    GradBucket = _class_or_stand_in("torch.distributed:GradBucket")


def version(tensor: torch.Tensor) -> int:
    """Counts in-place changes. Autograd skips this check for tensors that it does not hold."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """``version`` for many tensors, without a Python call for each."""
    try:
        return list(map(saved_version, tensors))
    except RuntimeError:
        return list(map(version, tensors))


saved_version: Callable[[Tensor], int] = attrgetter("_version")
"""``version`` for a tensor that autograd saves, which is never an inference tensor."""


@functools.cache
def name_of(operator: Operator) -> str:
    """``aten::add.Tensor`` is ``add``. Other libraries keep their prefix."""
    return str(operator.name()).removeprefix("aten::").partition(".")[0]


@functools.cache
def argument_names(operator: Operator) -> list[str]:
    """In order. Higher-order operators have no schema."""
    return [each.name for each in getattr(getattr(operator, "_schema", None), "arguments", ())]


def written_arguments(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The arguments that an operator changes in place, which only its schema tells."""
    schema = getattr(operator, "_schema", None)  # higher-order operators have none
    if schema is None or not schema.is_mutable:
        return []
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def flop_formula(operator: Any) -> Callable[..., int] | None:
    """The entry of torch's FLOP registry, to which libraries add their own operators."""
    formula: Callable[..., int] | None
    formula = flop_counter.flop_registry.get(getattr(operator, "overloadpacket", operator))
    return formula


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Map over an operator's arguments or results. torch's pytree has no public name."""
    return torch.utils._pytree.tree_map_only(Tensor, change, value)


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide operators from every mode, the ones that others have entered too."""
    context: AbstractContextManager[Any] = torch.utils._python_dispatch._disable_current_modes()
    return context


def without_function_mode(kind: type) -> AbstractContextManager[Any]:
    """Hide calls from the innermost function mode, if it is of this class."""
    is_there = isinstance(torch.overrides._get_current_function_mode(), kind)
    return torch.overrides._pop_mode_temporarily() if is_there else nullcontext()


def without_subclass_functions() -> AbstractContextManager[Any]:
    """Keep calls from a subclass's ``__torch_function__``, as torch's own default does."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def without_overrides() -> AbstractContextManager[Any]:
    """Keep calls from every ``__torch_function__``, those of modes included."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


def without_storage(
    kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a subclass that answers every operator itself. There is no public way."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def has_saved_tensor_hooks() -> bool:
    """Whether anything, such as a checkpoint, takes the tensors that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_autograd_function() -> bool:
    """Whether a custom function's ``forward`` is running, which turns forward-mode AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_dispatch_mode() -> bool:
    """Whether operators are being watched, as in any rehearsal."""
    return torch._C._len_torch_dispatch_stack() > 0


def backward_number() -> int:
    """Tells backward passes apart. It is -1 outside them."""
    return torch._C._current_graph_task_id()


def autograd_node_number() -> int:
    """Tells which saved tensors belong to one operator: it grows with each node of the graph."""
    return torch._C._autograd._get_sequence_nr()


def in_torch_checkpoint() -> bool:
    """Whether ``torch.utils.checkpoint`` is on the stack. Its reentrant form sets no flag."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def hidden_from_compiler(function: _Function) -> _Function:
    """``torch.compiler.disable`` without its cost for each call, for hooks on saved tensors."""
    with suppress(AttributeError):  # this runs on import, which must not fail
        frames: Any = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def in_function_transform() -> bool:
    """Whether ``torch.func`` is at work: it refuses the hooks that recomputation rests on."""
    return torch._C._are_functorch_transforms_active()


def multiply_all(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiply in place with a few kernel launches rather than one for each tensor."""
    if isinstance(factor, Tensor):
        for device, some in itertools.groupby(tensors, attrgetter("device")):
            torch._foreach_mul_(list(some), factor.to(device))
    elif tensors and factor != 1:
        torch._foreach_mul_(list(tensors), factor)


def add_all(destinations: Sequence[Tensor], sources: Sequence[Tensor], factor: float) -> None:
    """Add ``factor`` times the sources, with a few kernel launches if the tensors are alike."""
    torch._foreach_add_(list(destinations), list(sources), alpha=factor)


def copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy in one launch for each dtype. torch would launch for each tensor of a mixed list."""
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
    for pair in zip(destinations, sources, strict=True):
        groups.setdefault((pair[0].device, pair[0].dtype), []).append(pair)
    for pairs in groups.values():
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def output_shape(node: Any, index: int) -> torch.Size:
    """That of an output of the operator behind an autograd node. A ragged one has no elements."""
    output = node._input_metadata[index]
    return torch.Size([0] if output.is_nested_tensor else output.shape)


def is_ragged(node: Any, index: int) -> bool:
    """Whether that output is a nested tensor, whose size the node does not show."""
    return bool(node._input_metadata[index].is_nested_tensor)


def saved_by(node: Any, name: str, *, may_recompute: bool = False) -> Any:
    """What an autograd node keeps for backward, or None if reading it might recompute a block."""
    value: Any = getattr(node, f"_saved_{name}", None) if may_recompute else _kept_by(node, name)
    # A Python number comes back as a tensor, but one that gives way in type promotion.
    narrow = _NARROWER.get(value.dtype) if isinstance(value, Tensor) else None
    if narrow and value.is_cpu and not value.ndim:
        with without_dispatch_modes():  # to which it would be a number, and no valid argument
            if torch.result_type(value, value.new_empty((), dtype=narrow)) == narrow:
                return value.item()
    return value


def _kept_by(node: Any, name: str) -> Any:
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is None or hasattr(raw, "unpack_hook"):
        is_hooked = getattr(raw, "unpack_hook", None) is not None
        return None if is_hooked else getattr(node, f"_saved_{name}", None)
    # torch 2.9 does not show the hook. A recomputation starts by setting hooks, so forbid that.
    refusal = "This would recompute a block."
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(refusal):
            return getattr(node, f"_saved_{name}", None)
    except RuntimeError as error:
        if refusal not in str(error):
            raise
        return None


def assert_on_device(flag: Tensor, message: str) -> None:
    """Fail unless ``flag`` is set, without waiting for the device to tell."""
    torch._assert_async(flag, message)


@contextmanager
def without_gradient_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Mute the hooks that anybody has registered on these. Only their owners hold the handles."""
    tables: list[Any] = [
        table
        for each in parameters
        for table in (each._backward_hooks, each._post_accumulate_grad_hooks)
        if table
    ]
    hooks = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)


@contextmanager
def dropping_new_gradient_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Remove the hooks that anybody registers on these meanwhile."""

    def tables() -> list[Any]:
        pairs = ((x._backward_hooks, x._post_accumulate_grad_hooks) for x in parameters)
        return [table for pair in pairs for table in pair if table]

    earlier = set().union(*tables())  # a hook's key is unique in its process
    try:
        yield
    finally:
        for table in tables():
            for key in table.keys() - earlier:
                del table[key]


def unscale_and_check(tensors: Sequence[Tensor], inverse_scale: float, found: Tensor) -> None:
    """``GradScaler``'s fused kernel. The class would also own the scale and the decision to skip.

    ``tensors`` share a device and a dtype. ``found`` becomes 1 if any value is not finite.
    """
    if tensors[0].dtype != torch.bfloat16:
        inverse = torch.full_like(found, inverse_scale)
        torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), found, inverse)
    elif filled := [each for each in tensors if each.numel()]:  # CUDA's kernel takes no bf16
        multiply_all(filled, inverse_scale)
        found.masked_fill_(~largest_magnitudes(filled, found.device).isfinite().all(), 1)


def largest_magnitudes(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Each tensor's largest magnitude, or NaN, in a few kernel launches. None may be empty."""
    if device.type == "cpu":  # where that norm is not vectorised
        return torch.stack([tensor.abs().amax() for tensor in tensors])
    return torch.stack([norm.to(device) for norm in torch._foreach_norm(list(tensors), torch.inf)])


def cpu_allocations(function: Callable[[], Any]) -> list[int]:
    """The bytes that ``function`` allocates (+) and frees (-), in order, up to its result.

    Unlike the public profiler, the legacy one leaves a profiler on another thread undisturbed.
    """
    autograd: Any = torch.autograd
    extras = torch._C._profiler._ExperimentalConfig()
    flags = False, True, False, False, False  # of shapes, memory, stacks, FLOPs and modules
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, *flags, extras)
    )
    try:
        result = function()
        with torch.profiler.record_function("result"):
            del result  # torch warns if it is freed once the profiler has stopped
    finally:
        events = [event for thread in autograd._disable_profiler_legacy() for event in thread]
    before = itertools.takewhile(lambda event: event.name() != "result", events)
    return [event.cpu_memory_usage() for event in before if event.kind() == "memory_alloc"]
