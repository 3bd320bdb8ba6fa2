"""The private names of modules, optimizers and process groups, and of what wraps them."""

import sys
from collections.abc import Mapping
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

SUBMODULES = "_modules"
"""The attribute that holds a module's children, as opposed to modules that it merely refers to."""


IN_FABRIC_BACKWARD = "_in_fabric_backward"
"""The flag in ``fabric_wrappers`` without which a Fabric module refuses a backward pass."""


def outermost_method(module: nn.Module) -> str:
    """``forward``, or what ``module.compile()`` has put around it and its hooks."""
    return "_compiled_call_impl" if vars(module).get("_compiled_call_impl") else "forward"


def fabric_wrappers() -> list[ModuleType]:
    """The modules that define Fabric's wrappers, in whichever namespaces are loaded."""
    names = "lightning.fabric.wrappers", "lightning_fabric.wrappers"
    return [sys.modules[name] for name in names if name in sys.modules]


def is_lightning_module(module: nn.Module) -> bool:
    """Tell a LightningModule of either namespace without importing Lightning."""
    return "_trainer" in vars(module) and hasattr(type(module), "log")


def finished_work() -> object:
    """What a collective operator returns once it is done, to stand in for one that never ran."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()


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


RUNNING_DDP = "_active_ddp_module"
"""The attribute of DDP's class that ``running_ddp`` reads."""


def running_ddp() -> nn.Module | None:
    """The DDP wrapper whose forward pass is under way. A module does not know its wrapper."""
    wrapper: nn.Module | None = nn.parallel.DistributedDataParallel._active_ddp_module
    return wrapper


def pass_through(ddp: Any, output: Tensor | None) -> None:
    """All that DDP does around a forward pass. Its public call would also run the module."""
    ddp._pre_forward(0)
    ddp._post_forward(output)


def is_joining(ddp: nn.Module) -> bool:
    """Whether ``join`` lets ranks go on after one has run out. Its context manager does not say."""
    config: Any = ddp._join_config
    return bool(config.enable and not config.throw_on_early_termination)


def divides_by_active_ranks(ddp: nn.Module) -> bool:
    """Whether ``join`` averages over the ranks that have inputs left, which no hook is told."""
    return is_joining(ddp) and not getattr(ddp, "_divide_by_initial_world_size", True)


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


def reduced_size(ddp: nn.Module) -> tuple[int, int]:
    """The tensors and the bytes that DDP reduces, whatever has been frozen since it was built."""
    data: Any = ddp._get_ddp_logging_data()  # type: ignore[operator]
    return data["num_parameter_tensors"], data["total_parameter_size_bytes"]


def reduced_parameters(ddp: nn.Module) -> list[Tensor]:
    """The parameters that DDP has not been told to ignore."""
    parameters: list[Tensor] = vars(ddp)["_module_parameters"]
    return parameters


def collectives_so_far(group: Any) -> int | None:
    """A count that grows with each collective of a process group, if its backend keeps one."""
    try:
        return None if group is None else int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def is_batch_norm(module: nn.Module) -> bool:
    """Of any dimension, lazy or synchronized. Their common base has no public name."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def stock_scaler(model: Any) -> Any:
    """The ``GradScaler`` of the Fabric or the Trainer that runs a model or an optimizer, if any."""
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


def regroup(ddp: Any, group: Any) -> None:
    """Have DDP average over other ranks. A communication hook would leave its other collectives."""
    ddp._update_process_group(group)


def timeout_of(group: Any) -> timedelta | None:
    """How long a group's collectives may take. A new group would get torch's default instead."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


def has_step_hooks(optimizer: Any) -> bool:
    """Whether other code runs with a step. Schedulers mark their wrapper, which does nothing."""
    wrapper = vars(optimizer).get("step")
    tables = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    return any(getattr(optimizer, name, True) for name in tables) or (
        wrapper is not None and not hasattr(wrapper, "_wrapped_by_lr_sched")
    )


def clean_steps_of_grad_scaler(state: object) -> int | None:
    """The progress toward growth in a ``GradScaler``'s state, or None for any other state."""
    return state.get("_growth_tracker") if isinstance(state, Mapping) else None
