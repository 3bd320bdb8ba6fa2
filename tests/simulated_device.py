"""A second device, for finding on any machine the faults that otherwise need a GPU.

Its tensors are plain tensors with real values, kept in host memory. As on CUDA, mixing them with
CPU tensors is an error, backward runs on the device's own thread, and random numbers come from the
device's own generator. It has no streams and no allocator. Its collectives go through gloo.

torch cannot remove a device, so only the processes of the ``simulated`` fixture install it:
``simulated(2).run(function)``. There, use ``DEVICE`` or ``make_simulated_trainer``.
"""

import contextlib
import warnings
from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import _disable_current_modes

from tests.trainers import make_trainer

NAME = "simulated"
DEVICE = f"{NAME}:0"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_
_ACCEPT_CPU_TENSORS = {"copy_", "_copy_from", "_foreach_copy_", "index", "_index_put_impl_"}
_CHANGE_ONLY_METADATA = [
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
]
# torch's generic versions of these are missing, or round differently from the CPU's.
_NEED_THE_CPU_KERNEL = [
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.mse_loss.default,
    aten.native_layer_norm.default,
]
# The part of CUDA's autocast policy that the tests' models meet.
_IN_HALF_PRECISION = ["addmm", "bmm", "conv1d", "conv2d", "linear", "matmul", "mm"]
_IN_FULL_PRECISION = ["cross_entropy_loss", "layer_norm", "mse_loss"]
_COLLECTIVES = [
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allreduce_",
    "alltoall_base_",
    "barrier",
    "broadcast_",
    "gather_",
    "recv_",
    "reduce_",
    "scatter_",
    "send",
]
reads = 0  # of the device by the host, each of which would wait for a real one
_registrations = []  # torch drops a kernel when its library is collected


def install():
    """Give this process the device. It must end without Python's clean-up, which would abort."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _module)
    others, operators, collectives = (
        torch.library.Library(n, "IMPL") for n in ("_", "aten", "c10d")
    )
    _registrations.extend([others, operators, collectives])
    others.fallback(_compute, "PrivateUse1")
    for operator in _CHANGE_ONLY_METADATA:
        operators.impl(operator, partial(operator.redispatch, _CPU_KERNEL), "PrivateUse1")
    for operator in _NEED_THE_CPU_KERNEL:
        operators.impl(operator, partial(_compute, operator), "PrivateUse1")
    operators.impl(aten._copy_from.default, _copy, "PrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _IN_HALF_PRECISION + _IN_FULL_PRECISION:
        operators.impl(name, partial(_autocast, name), "AutocastPrivateUse1")
    with warnings.catch_warnings(action="ignore"):  # that these replace torch's own
        for name in _COLLECTIVES:
            operator = getattr(torch.ops.c10d, name).default
            collectives.impl(operator, partial(_communicate, operator), "PrivateUse1")
    torch.UntypedStorage.clone = _clone_storage


@contextlib.contextmanager
def like_cuda():
    """Have the two names by which torch's checkpoint replays CUDA's dropout, and not Apple's."""
    vars(_module).update(_initialized=True, device=lambda index: contextlib.nullcontext())
    try:
        yield
    finally:
        del _module._initialized, _module.device


@contextlib.contextmanager
def like_mps():
    """Have no float64."""
    _module.has_float64 = False
    try:
        yield
    finally:
        del _module.has_float64


def make_simulated_trainer(ddp=None, **settings):
    """``make_trainer`` on this device."""
    device, accelerator = torch.device(DEVICE), _Accelerator()
    if dist.is_initialized():
        devices = [device] * dist.get_world_size()
        strategy = _SharedDeviceDDP(accelerator, devices, process_group_backend="gloo", **ddp or {})
    else:
        strategy = SingleDeviceStrategy(device, accelerator)
    return make_trainer(accelerator="auto", strategy=strategy, **settings)


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class _SharedDeviceDDP(DDPStrategy):
    def determine_ddp_device_ids(self):
        return None  # with an index, Lightning asks for a CUDA stream


class _DeviceModule(getattr(backend_registration, "_DummyBackendModule", object)):
    """``torch.simulated``."""

    has_float64 = True

    def __init__(self):
        self.manual_seed_all(0)

    def manual_seed_all(self, seed):
        self._random_state = torch.Generator().manual_seed(seed).get_state()

    def get_rng_state(self, device=None):
        return self._random_state.clone()

    def set_rng_state(self, state, device=None):
        self._random_state = state.clone()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        pass


_module = _DeviceModule()


@contextlib.contextmanager
def _own_generator():
    """The CPU's kernels draw from the CPU's generator, so lend it the device's state."""
    of_host = torch.get_rng_state()
    torch.set_rng_state(_module.get_rng_state())
    try:
        yield
    finally:
        _module.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


def _device_storage(memory):
    address, size = memory.data_ptr(), memory.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(DEVICE), size)
    storage.memory = memory  # keeps it alive for as long as any view
    return storage


def _clone_storage(storage, stock=torch.UntypedStorage.clone):
    if storage.device.type != NAME:
        return stock(storage)
    with _disable_current_modes():  # torch's method needs an allocator
        return _device_storage(stock(storage.memory))


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _on_host(value):
    """A CPU tensor over the same memory."""
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.device.type != NAME:
        return value
    memory = getattr(value.untyped_storage(), "memory", None)
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return alias if memory is None else alias.set_(memory, *_layout(value))


def _follow(tensor, alias):
    """Give a tensor on the device the memory and the layout of a CPU tensor."""
    storage, memory = tensor.untyped_storage(), alias.untyped_storage()
    if getattr(storage, "memory", None) is not memory or storage.data_ptr() != memory.data_ptr():
        storage = _device_storage(memory)
    elif _layout(tensor) == _layout(alias):
        return tensor
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, tensor, storage, *_layout(alias)
    )
    return tensor


def _compute(operator, *args, **kwargs):
    """Run the CPU's kernel on aliases, and bring back what it returned or resized."""
    global reads
    reads += operator is aten._local_scalar_dense.default
    leaves, structure = pytree.tree_flatten((args, kwargs))
    if operator.overloadpacket.__name__ not in _ACCEPT_CPU_TENSORS and any(
        isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.ndim for leaf in leaves
    ):
        raise RuntimeError(f"{operator}: expected all tensors to be on the same device")
    if operator.overloadpacket is _UNSCALE and args[0][0].dtype == torch.bfloat16:
        raise NotImplementedError(f"{operator} is not implemented for bf16, as on CUDA")
    aliases = [_on_host(leaf) for leaf in leaves]
    args, kwargs = pytree.tree_unflatten(aliases, structure)
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    with _own_generator() if draws else contextlib.nullcontext():
        result = operator(*_restore_scalar_tensors(operator, args), **kwargs)
    inputs = {
        id(alias): leaf if leaf is alias else _follow(leaf, alias)
        for leaf, alias in zip(leaves, aliases, strict=True)
        if isinstance(leaf, torch.Tensor)
    }

    def on_device(output):
        if id(output) in inputs:
            return inputs[id(output)]
        if output.dtype == torch.float64 and not _module.has_float64:
            raise TypeError(f"{operator}: the device has no float64")
        return _follow(torch._C._acc.create_empty_tensor((0,), output.dtype), output)

    return pytree.tree_map_only(torch.Tensor, on_device, result)


def _restore_scalar_tensors(operator, args):
    """A scalar tensor reaches Python as a number, which most operators do not take back."""
    if torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return args
    takes_tensor = [str(formal.type) == "Tensor" for formal in operator._schema.arguments]
    return [
        torch.tensor(given) if wanted and isinstance(given, int | float) else given
        for given, wanted in zip(args, takes_tensor, strict=False)
    ]


def _autocast(name, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if name in _IN_HALF_PRECISION else torch.float32

    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    with torch.autocast(NAME, enabled=False):
        return getattr(aten, name)(*pytree.tree_map_only(torch.Tensor, cast, args), **kwargs)


def _copy(source, destination, non_blocking=False):
    global reads
    reads += destination.is_cpu and not non_blocking
    _on_host(destination).copy_(_on_host(source))
    return destination


def _communicate(operator, *args, **kwargs):
    """Finish the collective at once, so that its future holds tensors on the device."""
    host_args, host_kwargs = pytree.tree_map(_on_host, (args, kwargs))
    result = operator(*host_args, **host_kwargs)
    returns_tensors = isinstance(result, tuple)
    dist.Work.unbox(result[-1] if returns_tensors else result).wait()
    future = torch.futures.Future()
    future.set_result(pytree.tree_leaves(args[0]))
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if returns_tensors else work
