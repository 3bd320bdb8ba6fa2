"""Clipping a rank's gradient spike before it enters the residual.

The user's clipping sees only what is sent. The rest of a spike would wait in the residual, and
crowd out the true gradient for as many steps as it takes to leave.
"""

import math

import numpy as np

from lightning_efficient.compression.wire.layout import Array

_LARGEST_NORM = 2.0**64  # where the sum of squares leaves float32's range


class SpikeClip:
    """Clips a norm that alone takes the mean past the limit, and is far above the last step's.

    Bounds and factors are powers of two, so the last bits of a norm, which depend on the order of
    its sum, do not keep a resumed run from matching the one that saved it.
    """

    def __init__(self, max_norm: float | None, optimizers: int) -> None:
        """Without ``max_norm``, nothing is clipped until all ``optimizers`` are seen to clip."""
        self._max_norm, self._optimizers = max_norm, max(optimizers, 1)
        self._limits: dict[int, tuple[float, bool]] = {}
        self._usual_norm = 0.0

    def follow(self, optimizer: int, limit: float, *, by_value: bool) -> None:
        """Learn how the user clips the mean gradient for the optimizer of this index."""
        self._limits[optimizer] = limit, by_value

    def factor(self, norms: Array, rank: int, entries: int) -> float | None:
        """The factor for ``rank``, given the norms of all, or None if no rank has a spike."""
        # A spike is scaled down as a whole, which an optimizer that never clips must not feel.
        if self._max_norm is None and len(self._limits) < self._optimizers:
            return None
        max_norm = self._max_norm or math.hypot(
            *(
                limit * math.sqrt(entries if by_value else 1)
                for limit, by_value in self._limits.values()
            )
        )
        bound = max(len(norms) * max_norm, 2 * self._usual_norm)
        if norms.max() <= bound:
            return None
        excess = np.minimum(norms[rank], max(_LARGEST_NORM, 2 * bound)) / bound
        return 1 / _power_of_two_above(excess) if excess > 1 else 1.0

    def record(self, norms: Array) -> None:
        """Note the norms of a committed step."""
        if (largest := min(float(norms.max()), _LARGEST_NORM)) > 0:
            self._usual_norm = _power_of_two_above(largest)

    def state_dict(self) -> dict[str, float]:
        """What a resumed run needs to clip alike."""
        return {"usual_norm": self._usual_norm}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Continue from ``state``."""
        self._usual_norm = state["usual_norm"]


def _power_of_two_above(number: float) -> float:
    return math.ldexp(1, math.frexp(number)[1])
