"""Which of a model's parameters DDP may reduce, and hooks that follow a backward pass."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_efficient.compression.gradients.residuals import as_real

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
    """Enter each parameter in ``used`` when it gets a gradient."""
    # A C callable, so that a model of many small tensors runs no Python for each.
    return [
        parameter.register_post_accumulate_grad_hook(partial(used.__setitem__, name))
        for name, parameter in hookable(parameters)
    ]


def hookable(parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each while it takes hooks. DDP goes on reducing one that is frozen after DDP was built."""
    for name, parameter in parameters.items():
        if not parameter.is_inference():
            was_trained = parameter.requires_grad
            yield name, parameter.requires_grad_()
            parameter.requires_grad_(was_trained)


def weakly(method: Callable[..., Any], otherwise: Any = None) -> Callable[..., Any]:
    """For a hook on a model or an optimizer, which may outlive a run and must not keep it alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> Any:
        return otherwise if (alive := reference()) is None else alive(*args)

    return call
