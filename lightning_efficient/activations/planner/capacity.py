"""The memory that a device has for this process, and what weights and optimizers take of it."""

import functools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from lightning_efficient._compat import fsdp
from lightning_efficient._compat.fsdp import local
from lightning_efficient._shared.context import Footprint
from lightning_efficient._shared.isolation import without_other_ranks
from lightning_efficient._shared.optimizers import is_from_torch, new_optimizer
from lightning_efficient._shared.rewind import Snapshot
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient._shared.tensors import is_freed, is_plain
from lightning_efficient._shared.trees import leaves
from lightning_efficient.activations.planner.failures import unless_it_always_fails
from lightning_efficient.activations.planner.rehearse import measure_call

MARGIN, BATCH = "Margin", "The batch, and a rehearsal's two copies"
# For what no tensor shows. An accelerator's cache of blocks fragments, and its libraries grow.
_CPU_MARGIN, _ACCELERATOR_MARGIN = 0.05, 0.1

# By the controller that /proc/self/cgroup names: the folder, the limit, the usage, and the part of
# the usage that is cached files.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}

_SHAPE = 128, 128  # large enough for 8-bit optimizers to quantize their state


class DeviceCapacity:
    """Looks at the device once, before a step has run. Later, freed memory would look taken.

    Args:
        total: The device's memory, if the user has named it.
        local_ranks: The processes that share this host's memory, if the caller knows.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        footprints: Mapping[str, Footprint],
        total: int | None,
        local_ranks: int | None,
    ) -> None:
        self._model, self._device = model, device
        gradients = [parameter.grad for parameter in named_parameters(model).values()]
        gathered = [each for each in fsdp.sharded_by_gathered(model) if not is_freed(each)]
        of_step = bytes_on(device, [gradients, gathered, fsdp.held_gradients(model)])
        known = self._weights() + of_step + sum(each.existing for each in footprints.values())
        self._others: dict[str, int] = {}
        self._out_of_reach = 0
        if device.type == "cpu":
            self.total = total or known + available_on_host() // (local_ranks or _local_ranks())
            return
        backend = torch.get_device_module(device)
        if hasattr(backend, "memory_allocated"):
            self._others["Other tensors"] = max(backend.memory_allocated(device) - known, 0)
        self.total = total or self._ask_driver(backend)

    def outside_step(self, footprints: Mapping[str, Footprint], batch: Any) -> dict[str, int]:
        """What takes memory beside the step, by name."""
        margin = _CPU_MARGIN if self._device.type == "cpu" else _ACCELERATOR_MARGIN
        parts = {
            "Weights and buffers": self._weights(),
            **{name: each.lasting for name, each in footprints.items()},
            BATCH: 3 * bytes_on(self._device, [batch]),
            **self._others,
            "The driver and other processes": self._out_of_reach,
            MARGIN: int(margin * (self.total - self._out_of_reach)),
        }
        return {name: size for name, size in parts.items() if size}

    def _weights(self) -> int:
        parameters = named_parameters(self._model).values()
        shards = (fsdp.local(each) for each in parameters if fsdp.is_dtensor(each))
        padding = sum(
            each.untyped_storage().nbytes() - each.nbytes for each in shards if is_plain(each)
        )
        return bytes_on(self._device, [parameters, self._model.buffers()]) + padding

    def _ask_driver(self, backend: Any) -> int:
        if self._device.type == "mps":
            return int(backend.recommended_max_memory())
        if not hasattr(backend, "mem_get_info"):
            raise ValueError(
                f"`memory_budget='auto'` cannot tell how much memory {self._device} has. Name it, "
                "as in `device_memory='24GiB'`."
            )
        free, total = backend.mem_get_info(self._device)
        usable = free + backend.memory_reserved(self._device)
        if hasattr(backend, "get_per_process_memory_fraction"):
            usable = min(usable, int(total * backend.get_per_process_memory_fraction(self._device)))
        self._out_of_reach = total - usable
        return int(total)


def available_on_host(root: Path = Path("/")) -> int:
    """The bytes that can still be allocated without swapping, or passing a container's limit."""
    if (kibibytes := _entry(root / "proc/meminfo", "MemAvailable:")) is None:
        import psutil  # a dependency only where there is no /proc

        return int(psutil.virtual_memory().available)
    return max(min([1024 * kibibytes, *_room_in_cgroups(root)]), 0)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Any group above the process's own may set the limit. A container sees only the top."""
    for controller, path in re.findall(r"^\d+:(.*?):/(.*)", _text(root / "proc/self/cgroup"), re.M):
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, cached = _CGROUPS[controller]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / mount / group
            if (limit := _entry(folder / limit_file)) is not None:
                usage = _entry(folder / usage_file) or 0
                yield limit - usage + (_entry(folder / "memory.stat", cached) or 0)


def _entry(file: Path, label: str = "") -> int | None:
    found = re.search(rf"^{label}\s*(\d+)", _text(file), re.M)
    return int(found[1]) if found else None


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _local_ranks() -> int:
    """Without torchrun's word for it, all ranks are taken to be on this host."""
    everyone = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE", everyone))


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
