"""Reading a memory budget as people write it, and writing sizes as people read them."""

import math
import re
from dataclasses import dataclass
from numbers import Real

MIB = 2**20

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_QUANTITY = re.compile(r"\s*([-+]?[\d_.]+(?:e[-+]?\d+)?)\s*([a-z]*|%)\s*")
_FORMS = "a number of bytes, a size such as '6GiB' or '500 MB', or a share such as '50%'"


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or a share of the peak without checkpointing."""

    amount: float
    is_share: bool = False

    def in_bytes(self, unwrapped_peak: int) -> int:
        """The budget for a step with this peak."""
        return int(self.amount * unwrapped_peak if self.is_share else self.amount)


def parse_budget(value: object) -> Budget:
    """Read the ``memory_budget`` argument."""
    message = f"`memory_budget` must be {_FORMS}, got {value!r}."
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value.lower())
        if match is None or match[2] not in (*_UNITS, "%"):
            raise ValueError(f"{message} The units are B, kB, MB, GB, TB, KiB, MiB, GiB and TiB.")
        try:
            number, unit = float(match[1]), match[2]
        except ValueError:
            raise ValueError(message) from None
    elif isinstance(value, Real) and not isinstance(value, bool):
        number, unit = float(value), ""
    else:
        raise TypeError(message)

    if not (math.isfinite(number) and number > 0):
        raise ValueError(f"`memory_budget` must be positive and finite, got {value!r}.")
    if unit == "%":
        if number > 100:
            raise ValueError(
                f"`memory_budget` is a share of the peak without checkpointing, so it cannot "
                f"exceed 100%, got {value!r}."
            )
        return Budget(number / 100, is_share=True)
    if not unit and number < 1:
        raise ValueError(f"{message} For a share, write '{number * 100:g}%'.")
    return Budget(number * _UNITS[unit])


def format_bytes(size: int) -> str:
    """Write a size in the largest unit that suits it."""
    for unit, scale in (("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
