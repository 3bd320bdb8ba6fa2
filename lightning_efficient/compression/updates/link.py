"""What the exchanges of all optimizers have in common, and the errors that they carry."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lightning_efficient._errors import LossScaleError
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.kernels.sample import Case
from lightning_efficient.compression.residuals import as_real
from lightning_efficient.compression.settings import agree
from lightning_efficient.compression.transport import Transport
from lightning_efficient.compression.updates.rounds import Header
from lightning_efficient.compression.updates.settings import UpdateSettings


class Link:
    """Settings and kernels on which all ranks have agreed. Build it on all of them.

    Args:
        outline: Anything else that must be equal on all ranks.
    """

    def __init__(
        self,
        settings: UpdateSettings,
        transport: Transport,
        parameters: Collection[Tensor],
        outline: object,
    ) -> None:
        self.settings, self.transport = settings, transport
        kinds = {
            (each.device, torch.promote_types(as_real(each).dtype, torch.float32))
            for each in parameters
        }
        cases = (
            Case(*kind, False, settings.encoding, transport.world_size, False) for kind in kinds
        )
        self.kernels = KernelChoice(settings.kernels, cases)
        sizes = [(each.numel(), each.requires_grad) for each in parameters]
        agree(settings.describe(), (sizes, outline), self.kernels, transport)
        self._failure: str | None = None

    @property
    def has_failed(self) -> bool:
        """Whether this rank has an error for all ranks to raise."""
        return self._failure is not None

    def fail(self, reason: str) -> None:
        """Have the next ``check`` raise ``LossScaleError``."""
        self._failure = self._failure or reason

    def check(self, headers: Sequence[Header]) -> None:
        """Raise, on all ranks alike, if their headers show that they cannot go on."""
        if failed := [rank for rank, header in enumerate(headers) if header.has_failed]:
            reasons, self._failure = self.transport.gather_json(self._failure), None
            raise LossScaleError(f"On rank {failed[0]}: {reasons[failed[0]]}")
        if len({header.place for header in headers}) > 1:
            raise RuntimeError(
                "The ranks have reached different exchanges of update compression. With several "
                "optimizers, all ranks must step each equally often, and all must thaw the same "
                "parameters on the same step. Give a GradScaler of your own as `scaler=`."
            )
        if broken := [rank for rank, header in enumerate(headers) if not header.is_finite]:
            raise FloatingPointError(
                f"The weights of rank {broken[0]} are no longer finite, and were not exchanged. "
                "LossScalingPrecision or LossScaler skips the steps that cause this, in bf16 too. "
                "If the loss was rising, lower the learning rate or `outer_lr`."
            )
