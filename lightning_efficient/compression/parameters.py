"""Which of a model's parameters DDP may reduce, and which a backward pass has reached."""

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_efficient.compression.residuals import as_real

_Parameter = TypeVar("_Parameter", bound=Tensor)


def reducible(
    parameters: Mapping[str, _Parameter], ddp: DistributedDataParallel | None
) -> dict[str, _Parameter]:
    """Leave out what DDP ignores, such as a rank's own experts: it may differ between ranks."""
    floats = {name: p for name, p in parameters.items() if as_real(p).is_floating_point()}
    if ddp is None:
        return floats
    reduced = {
        id(parameter)
        for path, module in ddp.module.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if f"{path}.{name}" not in ddp.parameters_to_ignore
    }
    return {name: parameter for name, parameter in floats.items() if id(parameter) in reduced}


def note_use(parameters: Mapping[str, Tensor], used: dict[str, Tensor]) -> list[RemovableHandle]:
    """Enter each parameter in ``used`` when it gets a gradient.

    Frozen ones too: DDP goes on reducing a parameter that is frozen after DDP was built.
    """
    handles = []
    for name, parameter in parameters.items():
        if not parameter.is_inference():
            was_trained = parameter.requires_grad
            # A C callable, so that a model of many small tensors runs no Python for each.
            note = partial(used.__setitem__, name)
            handles.append(parameter.requires_grad_().register_post_accumulate_grad_hook(note))
            parameter.requires_grad_(was_trained)
    return handles
