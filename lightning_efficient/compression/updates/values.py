"""Reading and swapping the values of a parameter, whether it is real, complex or sharded."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from lightning_efficient._compat.fsdp import is_dtensor, local
from lightning_efficient.compression.gradients.residuals import as_real


def own_values(parameter: Tensor) -> Tensor:
    """A real view of the parameter, or of this rank's shard of it."""
    return as_real(local(parameter))


@contextmanager
def holding(parameters: Iterable[Tensor], values: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Have parameters hold other real values for a while. Yields those that they held."""
    with ExitStack() as stack:
        earlier = []
        for parameter, real in zip(parameters, values, strict=True):
            shown = torch.view_as_complex(real) if parameter.is_complex() else real
            earlier.append(_swap(parameter, shown.to(parameter.dtype)))
            stack.callback(_swap, parameter, earlier[-1])
        yield earlier


def _swap(parameter: Tensor, values: Tensor) -> Tensor:
    if not is_dtensor(parameter):
        earlier, parameter.data = parameter.data, values
        return earlier
    shard = local(parameter).data  # FSDP2 gathers from this memory, so it cannot be exchanged
    earlier = shard.clone()
    shard.copy_(values)
    return earlier
