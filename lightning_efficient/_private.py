"""The private names that the cores call or read, each with its reason: of torch, and of wrappers.

``tests/test_private.py`` fails when one of them moves. Names that are only matched as text, such as
those of operators, stay where they are matched, and patched ones are listed in ``_patches.py``.
"""

import itertools
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import flop_counter

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _class_or_stand_in(path: str) -> Any:
    """The package must import without it. ``_private_names.py`` refuses whatever needs it."""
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

SUBMODULES = "_modules"
"""The attribute that holds a module's children, as opposed to modules that it merely refers to."""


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


IN_FABRIC_BACKWARD = "_in_fabric_backward"
"""The flag in ``fabric_wrappers`` without which a Fabric module refuses a backward pass."""


def fabric_wrappers() -> list[ModuleType]:
    """The modules that define Fabric's wrappers, in whichever namespaces are loaded."""
    names = "lightning.fabric.wrappers", "lightning_fabric.wrappers"
    return [sys.modules[name] for name in names if name in sys.modules]


def is_lightning_module(module: nn.Module) -> bool:
    """Tell a LightningModule of either namespace without importing Lightning."""
    return "_trainer" in vars(module) and hasattr(type(module), "log")


def in_function_transform() -> bool:
    """Whether ``torch.func`` is at work: it refuses the hooks that recomputation rests on."""
    return torch._C._are_functorch_transforms_active()


def finished_work() -> object:
    """What a collective operator returns once it is done, to stand in for one that never ran."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()


def multiply_all(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiply in place with a few kernel launches rather than one for each tensor."""
    if isinstance(factor, Tensor):
        for device, some in itertools.groupby(tensors, attrgetter("device")):
            torch._foreach_mul_(list(some), factor.to(device))
    elif tensors and factor != 1:
        torch._foreach_mul_(list(tensors), factor)


def copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy in one launch for each dtype. torch would launch for each tensor of a mixed list."""
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
    for pair in zip(destinations, sources, strict=True):
        groups.setdefault((pair[0].device, pair[0].dtype), []).append(pair)
    for pairs in groups.values():
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def unscales_in_step(optimizer: Any) -> bool:
    """Fused optimizers say so by this flag, and Lightning then leaves their gradients scaled."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def takes_step_hooks(optimizer: Any) -> bool:
    """Wrappers that skip ``Optimizer.__init__`` inherit the hook methods, but not their lists."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def wrapped_optimizer(optimizer: Any) -> tuple[torch.optim.Optimizer, Any]:
    """The optimizer inside a Trainer's or Fabric's wrapper, and the plugin that steps it."""
    strategy = vars(optimizer).get("_strategy")
    if strategy is None or "_optimizer" not in vars(optimizer):
        return optimizer, None
    return optimizer._optimizer, getattr(strategy, "precision_plugin", None) or strategy.precision


def named_buffers(model: nn.Module) -> list[tuple[str, Tensor, bool]]:
    """Each buffer, and whether it is persistent. Asking ``state_dict`` would cost far more."""
    return [
        (f"{path}.{name}" if path else name, buffer, name not in module._non_persistent_buffers_set)
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]


def running_ddp() -> nn.Module | None:
    """The DDP wrapper whose forward pass is under way. A module does not know its wrapper."""
    wrapper: nn.Module | None = nn.parallel.DistributedDataParallel._active_ddp_module
    return wrapper


def is_joining(ddp: nn.Module) -> bool:
    """Whether ``join`` lets ranks go on after one has run out. Its context manager does not say."""
    config: Any = ddp._join_config
    return bool(config.enable and not config.throw_on_early_termination)


def divides_by_active_ranks(ddp: nn.Module) -> bool:
    """Whether ``join`` averages over the ranks that have inputs left, which no hook is told."""
    return is_joining(ddp) and not getattr(ddp, "_divide_by_initial_world_size", True)


def output_shape(node: Any, index: int) -> torch.Size:
    """That of an output of the operator behind an autograd node. A ragged one has no elements."""
    output = node._input_metadata[index]
    return torch.Size([0] if output.is_nested_tensor else output.shape)


def saved_by(node: Any, name: str, *, may_recompute: bool = False) -> Any:
    """What an autograd node keeps for backward, or None if reading it might recompute a block."""
    value = getattr(node, f"_saved_{name}", None) if may_recompute else _kept_by(node, name)
    if isinstance(value, Tensor) and value.is_cpu and not value.ndim:
        # A Python number comes back as a tensor, but one that gives way in type promotion.
        narrow = {torch.float64: torch.half, torch.int64: torch.int8}.get(value.dtype)
        with without_dispatch_modes():  # to which it would be a number, and no valid argument
            if narrow and torch.result_type(value, value.new_empty((), dtype=narrow)) == narrow:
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


def wrapped_module(model: nn.Module) -> nn.Module | None:
    """What Fabric's wrapper or the compiler's runs. Fabric's ``module`` would skip DDP."""
    children = model._modules
    return children.get("_forward_module", children.get("_orig_mod"))


def trainer_of(model: nn.Module) -> Any:
    """A LightningModule's Trainer, or None. Its ``trainer`` property raises without one."""
    return vars(model).get("_trainer")


def model_of_trainer(model: nn.Module) -> nn.Module:
    """A LightningModule as its Trainer wraps it."""
    trainer = trainer_of(model)
    if trainer is None or trainer.lightning_module is not model:
        return model
    wrapped: nn.Module = trainer.strategy.model
    return wrapped


def assert_on_device(flag: Tensor, message: str) -> None:
    """Fail unless ``flag`` is set, without waiting for the device to tell."""
    torch._assert_async(flag, message)


def reduced_size(ddp: nn.Module) -> tuple[int, int]:
    """The tensors and the bytes that DDP reduces, whatever has been frozen since it was built."""
    data: Any = ddp._get_ddp_logging_data()  # type: ignore[operator]
    return data["num_parameter_tensors"], data["total_parameter_size_bytes"]


def reduced_parameters(ddp: nn.Module) -> list[Tensor]:
    """The parameters that DDP has not been told to ignore."""
    parameters: list[Tensor] = vars(ddp)["_module_parameters"]
    return parameters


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


def collectives_so_far(group: Any) -> int | None:
    """A count that grows with each collective of a process group, if its backend keeps one."""
    try:
        return None if group is None else int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def is_batch_norm(module: nn.Module) -> bool:
    """Of any dimension, lazy or synchronized. Their common base has no public name."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def stock_scaler(model: nn.Module) -> Any:
    """The ``GradScaler`` of the Fabric or the Trainer that runs ``model``, if it has one."""
    strategy = vars(model).get("_strategy") or getattr(trainer_of(model), "strategy", None)
    plugin = getattr(strategy, "precision_plugin", None) or getattr(strategy, "precision", None)
    scaler = getattr(plugin, "scaler", None)
    return scaler if isinstance(scaler, torch.amp.GradScaler) else None


def communication_hook(ddp: nn.Module) -> str | None:
    """The name of the hook that is registered on DDP, which only its logging data tell."""
    name: str | None = ddp._get_ddp_logging_data().get("comm_hook")  # type: ignore[operator]
    return name or None


def option_past_reducer(ddp: nn.Module) -> str | None:
    """An option by which DDP communicates from hooks of its own, whatever its reducer does."""
    if ddp._delay_all_reduce_params:
        return "`delay_all_reduce_named_params`"
    return "`optimize_ddp='python_reducer'`" if ddp._use_python_reducer else None


def timeout_of(group: Any) -> timedelta | None:
    """How long a group's collectives may take. A new group would get torch's default instead."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)
