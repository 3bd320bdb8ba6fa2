"""Adding up many passes in bfloat16 gradients, which stop growing after a few hundred."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lightning_efficient._compat.fsdp import local
from lightning_efficient.accumulation.weights.scalars import Scalar

_LONGEST_RUN = 32  # so many roundings cost about as much as those of one backward pass


class LongSums:
    """Moves such gradients to float32 sums every so often: on the host, which has room."""

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters, self._passes = parameters, 0
        self._sums: dict[Tensor, Tensor] = {}

    def before_pass(self, at_least: int = 0) -> None:
        """Count a backward pass that is about to add to a sum of ``at_least`` so many."""
        is_long = max(self._passes + 1, at_least) > _LONGEST_RUN
        if is_long and not self._passes % _LONGEST_RUN:
            for parameter in self._parameters():
                if (gradient := _narrow_gradient(parameter)) is None:
                    continue
                if parameter not in self._sums:
                    self._sums[parameter] = torch.zeros(
                        gradient.shape, dtype=torch.float32, device="cpu"
                    )
                self._sums[parameter] += gradient.cpu()
                gradient.zero_()
        self._passes += 1

    def multiply(self, factor: Scalar) -> None:
        """As ``.grad`` is multiplied."""
        for total in self._sums.values():
            total.mul_(float(factor))

    def bring_back(self) -> None:
        """Make ``.grad`` the whole sum again."""
        self._passes = 0
        while self._sums:
            parameter, total = self._sums.popitem()
            if (gradient := _narrow_gradient(parameter)) is not None:
                gradient.copy_(total.add_(gradient.cpu()))


def _narrow_gradient(parameter: Tensor) -> Tensor | None:
    if (gradient := parameter.grad) is None or gradient.is_sparse:
        return None
    return local(gradient).detach() if gradient.dtype == torch.bfloat16 else None
