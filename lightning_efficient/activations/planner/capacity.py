"""How much memory a device has for this process, and what is left of it for a step."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_efficient._compat import fsdp
from lightning_efficient._shared.context import Footprint
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient._shared.tensors import is_freed, is_plain
from lightning_efficient.activations.planner.optimizers import bytes_on

MARGIN = "Margin"
# For what no tensor shows. An accelerator's cache of blocks fragments, and its libraries grow.
_CPU_MARGIN, _ACCELERATOR_MARGIN = 0.05, 0.1

# By the controller that /proc/self/cgroup names: the folder, the limit, the usage, and the part of
# the usage that is cached files.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class Capacity:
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
            "The batch, and a rehearsal's two copies": 3 * bytes_on(self._device, [batch]),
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
