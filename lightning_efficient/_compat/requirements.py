"""Which private names each feature needs, so that a release without one fails only that feature.

A name that is read with a fallback is not listed. A test fails if any other is left out.
"""

import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from lightning_efficient._compat import fsdp

Feature = Literal[
    "Loss scaling",
    "Gradient accumulation",
    "Exact splitting",
    "Activation checkpointing",
    "Planning for a memory budget",
    "Gradient compression",
    "Update compression",
    "Support for FSDP2",
]

_LOOP = "fit_loop._should_accumulate fit_loop.epoch_loop._num_ready_batches_reached"
_SIGNALS = "_signal_connector._sigterm_notifier_fn _signal_connector._slurm_sigusr_handler_fn"
_LOGGING = f"{_LOOP} fit_loop.epoch_loop._batches_that_stepped {_SIGNALS}"
_BACKWARD = "_C._current_graph_task_id autograd.Variable._execution_engine"
_HOOKS = "Tensor._backward_hooks Tensor._post_accumulate_grad_hooks"
_BATCH_NORM = "nn.modules.batchnorm._BatchNorm"
_REHEARSAL = {
    "c10d": "_C._distributed_c10d._create_work_from_future",
    "fsdp_state": "_state_ctx _comm_ctx",
    "fsdp_group": "post_backward _to_sharded _reset_sharded_params",
    "fsdp_parameter": "_init_extensions reset_sharded_param free_unsharded_param _module_info",
}

# By feature and by owner, as `_owners` names them.
NEEDS: dict[Feature, dict[str, str]] = {
    "Loss scaling": {
        "torch": "_amp_foreach_non_finite_check_and_unscale_ _foreach_mul_ _foreach_copy_ "
        "_foreach_norm",
        "module": "_non_persistent_buffers_set",
        "ddp": "_join_config",
        "trainer": f"{_LOGGING} precision_plugin._after_closure",
    },
    "Gradient accumulation": {
        "torch": f"_foreach_mul_ _foreach_copy_ Tensor._version {_HOOKS} {_BACKWARD} "
        "autograd.graph.Node._input_metadata utils._python_dispatch._disable_current_modes "
        "nn.parallel.DistributedDataParallel._active_ddp_module",
        "c10d": "distributed.ProcessGroup._get_sequence_number_for_group",
        "ddp": "_join_config _module_parameters _pre_forward _post_forward",
        "fsdp_state": "_is_root _register_root_post_backward_final_callback",
        "fsdp_group": "reduce_grads all_reduce_grads post_backward _wait_for_post_backward",
        "trainer": f"{_LOGGING} fit_loop._combined_loader fit_loop._data_fetcher "
        "fit_loop._skip_backward fit_loop.epoch_loop.automatic_optimization._training_step",
    },
    "Exact splitting": {
        "torch": "_ops.OpOverload utils._python_dispatch.TorchDispatchMode "
        "overrides._get_current_function_mode overrides._pop_mode_temporarily "
        "_C._autograd._top_saved_tensors_default_hooks",
        **_REHEARSAL,
    },
    "Activation checkpointing": {
        "torch": "Tensor._version Tensor._base _ops.OpOverload _C._are_functorch_transforms_active "
        "_C._autograd._get_sequence_nr utils._pytree.tree_map_only "
        "utils._python_dispatch.TorchDispatchMode utils._python_dispatch._disable_current_modes "
        "_C._dynamo.eval_frame._FrameExecStrategy _C._dynamo.eval_frame._FrameAction "
        "_C._dynamo.eval_frame.set_code_exec_strategy",
        "fsdp_state": "_training_state _modules_to_run_forward _states_to_forward_prefetch "
        "_root_pre_forward _register_pre_backward_hook",
        "fsdp_group": "pre_forward post_forward unshard wait_for_unshard _post_forward_indices",
        "fsdp_parameter": "_module_info",
        "trainer": f"{_LOGGING} fit_loop.epoch_loop._build_kwargs",
    },
    "Planning for a memory budget": {
        "torch": f"{_HOOKS} _C._profiler._ExperimentalConfig "
        "autograd._enable_profiler_legacy autograd._disable_profiler_legacy "
        "Tensor._make_wrapper_subclass _C._autograd._top_saved_tensors_default_hooks "
        "_C.DisableTorchFunction "
        "_C.DisableTorchFunctionSubclass _C._is_fwd_grad_enabled _C._len_torch_dispatch_stack",
        "ddp": "_get_ddp_logging_data",
        **_REHEARSAL,
    },
    "Gradient compression": {
        "torch": f"_assert_async _foreach_mul_ _foreach_copy_ {_BACKWARD} {_BATCH_NORM} "
        "nn.parallel.DistributedDataParallel._active_ddp_module",
        "module": "_non_persistent_buffers_set",
        "ddp": "_join_config _get_ddp_logging_data _delay_all_reduce_params _use_python_reducer "
        "_default_broadcast_coalesced",
        "fsdp_state": "_root_post_backward_final_callback",
        "fsdp_group": "reduce_grads all_reduce_grads post_backward _wait_for_post_backward",
        "trainer": _LOGGING,
    },
    "Update compression": {
        "torch": "_assert_async _foreach_add_ _foreach_copy_ _foreach_mul_ Tensor._version",
        "c10d": "distributed.ProcessGroup._get_backend distributed.ProcessGroup._device_types",
        "module": "_non_persistent_buffers_set",
        "ddp": "_join_config _get_ddp_logging_data _delay_all_reduce_params _use_python_reducer "
        "_update_process_group",
        "fsdp_parameter": "sharded_param._spec",
        "trainer": _LOGGING,
    },
    "Support for FSDP2": {
        "fsdp_group": "mesh_info gradient_divide_factor _all_reduce_hook _partial_reduce_output",
        "fsdp_parameter": "sharded_param._local_tensor is_dtensor mp_policy offload_to_cpu",
    },
}


def require(
    feature: Feature, module: nn.Module | None = None, ddp: Any = None, *, trainer: Any = None
) -> None:
    """Refuse a feature as it is set up, if torch or one of these objects lacks a name for it."""
    kind = "torch"
    try:
        for kind, owner in _owners(module, ddp, trainer):
            if owner is not None and (names := NEEDS[feature].get(kind)):
                attrgetter(*names.split())(owner)
    except AttributeError as error:
        release = f"torch {torch.__version__}"
        if kind == "trainer":
            lightning = sys.modules.get("lightning") or sys.modules["pytorch_lightning"]
            release = f"Lightning {lightning.__version__}"
        raise RuntimeError(
            f"{feature} needs a private name that {release} does not have: {error}. Upgrade "
            "lightning-efficient, or install a release that its README lists as tested."
        ) from error


def _owners(module: nn.Module | None, ddp: Any, trainer: Any) -> Iterator[tuple[str, Any]]:
    """The run's own objects, because many of the names exist only on an instance."""
    yield from {"torch": torch, "module": module, "ddp": ddp}.items()
    if module is not None and dist.is_available() and dist.is_initialized():
        yield "c10d", torch
        for group in fsdp.parameter_groups(module)[:1]:
            yield "fsdp_state", fsdp.states(module)[0]
            yield "fsdp_group", group
            yield "fsdp_parameter", group.fsdp_params[0]
    yield "trainer", trainer
