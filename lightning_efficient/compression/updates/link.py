"""What the exchanges of all optimizers have in common, and the errors that they carry."""

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_efficient._shared.errors import LossScaleError
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.kernels.sample import Case
from lightning_efficient.compression.settings import agree
from lightning_efficient.compression.timing import Timekeeper
from lightning_efficient.compression.updates.rounds import Header
from lightning_efficient.compression.updates.settings import UpdateSettings
from lightning_efficient.compression.updates.values import own_values
from lightning_efficient.compression.wire.transport import Transport


class Link:
    """Settings and kernels on which all ranks have agreed. Build it on all of them.

    Args:
        outline: Anything else that must be equal on all ranks.
        shard_group: The ranks that hold the rest of a sharded model. They must fail together.

    Attributes:
        buffer_bytes: This rank's share of what dense DDP would broadcast before each step.
    """

    def __init__(
        self,
        settings: UpdateSettings,
        transport: Transport,
        parameters: Collection[Tensor],
        outline: object,
        shard_group: Transport | None = None,
    ) -> None:
        self.settings, self.transport, self._shard_group = settings, transport, shard_group
        kinds = {
            (each.device, torch.promote_types(own_values(each).dtype, torch.float32))
            for each in parameters
        }
        cases = (
            Case(*kind, False, settings.encoding, transport.world_size, False) for kind in kinds
        )
        self.kernels = KernelChoice(settings.kernels, cases)
        sizes = [(each.numel(), each.requires_grad) for each in parameters]
        everyone = Transport(dist.group.WORLD, transport.device) if shard_group else transport
        agree(settings.describe(), (sizes, outline), self.kernels, everyone)
        self.timing = Timekeeper("Update compression", transport, everyone, parameters)
        if settings.measure_link:
            self.timing.measure_link()
        self.buffer_bytes = 0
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
        peer = "replica" if self._shard_group else "rank"
        if failed := [rank for rank, header in enumerate(headers) if header.has_failed]:
            reasons, self._failure = self.transport.gather_json(self._failure), None
            raise LossScaleError(f"On {peer} {failed[0]}: {reasons[failed[0]]}")
        faults = [len({each.place for each in headers}) > 1, *(not h.is_finite for h in headers)]
        if self._shard_group:
            faults = self._shard_group.any(faults).tolist()
        is_out_of_step, *are_broken = faults
        if is_out_of_step:
            raise RuntimeError(
                "The ranks have reached different exchanges of update compression. With several "
                "optimizers, all ranks must step each equally often, and all must thaw the same "
                "parameters on the same step. Give a GradScaler of your own as `scaler=`."
            )
        if broken := [rank for rank, is_broken in enumerate(are_broken) if is_broken]:
            raise FloatingPointError(
                f"The weights of {peer} {broken[0]} are no longer finite, and were not exchanged. "
                "LossScalingPrecision or LossScaler skips the steps that cause this, in bf16 too. "
                "If the loss was rising, lower the learning rate or `outer_lr`."
            )
