"""The checked arguments that ``UpdateCompression`` and ``compress_updates`` have in common."""

from typing import NamedTuple

from lightning_efficient._shared.arguments import check_integer, check_number
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.settings import Momentum, check_settings, describe
from lightning_efficient.compression.wire.codec import Encoding

SYNC_EVERY = 8
_OVERLAP_STEPS = 2  # enough for 10 Mbit/s; each further step costs validation loss


class UpdateSettings(NamedTuple):
    """None stands for a default that follows the number of ranks or the optimizer."""

    threshold: ThresholdRule | None
    sync_every: int
    outer_lr: float | None
    outer_momentum: float
    overlap: int  # in steps
    encoding: Encoding
    momentum: Momentum
    kernels: KernelName
    measure_link: bool = True  # older pickles lack it

    def describe(self) -> dict[str, str]:
        """Each setting as text that is equal on ranks that agree."""
        return describe(self._asdict())


def check_update_settings(
    threshold: ThresholdRule | float | None = None,
    sync_every: int = SYNC_EVERY,
    outer_lr: float | None = None,
    outer_momentum: float = 0.0,
    overlap: bool | int = True,
    encoding: Encoding = "exponent",
    momentum: Momentum = "auto",
    kernels: KernelName = "auto",
    measure_link: bool = True,
) -> UpdateSettings:
    """Refuse bad arguments."""
    common = check_settings(
        threshold, False, encoding, 0, None, momentum, kernels, None, measure_link
    )
    sync_every = check_integer("sync_every", sync_every, 1)
    if outer_lr is not None:
        outer_lr = check_number("outer_lr", outer_lr, "above 0, or None", lambda x: x > 0)
    if isinstance(overlap, bool):
        overlap = min(_OVERLAP_STEPS, sync_every) if overlap else 0
    if (steps := check_integer("overlap", overlap, 0)) > sync_every:
        raise ValueError(
            f"`overlap={steps}` would let an exchange travel past the next one. Use at most "
            f"`sync_every` ({sync_every}) steps, or True."
        )
    return UpdateSettings(
        None if threshold is None else common.threshold,
        sync_every,
        outer_lr,
        check_number("outer_momentum", outer_momentum, "in [0, 1)", lambda x: 0 <= x < 1),
        steps,
        common.encoding,
        common.momentum,
        common.kernels,
        common.measure_link,
    )
