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
_SIZES = "a number of bytes or a size such as '6GiB' or '500 MB'"
_BUDGETS = f"'auto', a share such as '50%', {_SIZES}"
_FEWEST_BARE_BYTES = 1000


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or a share of the peak without checkpointing."""

    amount: float
    is_share: bool = False

    def in_bytes(self, unwrapped_peak: int) -> int:
        """The budget for a step with this peak."""
        return int(self.amount * unwrapped_peak if self.is_share else self.amount)


@dataclass(frozen=True)
class AutoBudget:
    """What is left of the device's memory, which is found out unless ``total`` names it."""

    total: int | None = None


def check_budget(memory_budget: object, device_memory: object) -> Budget | AutoBudget | None:
    """Read the two arguments. ``device_memory`` alone implies "auto"."""
    is_auto = isinstance(memory_budget, str) and memory_budget.strip().lower() == "auto"
    if device_memory is None:
        if is_auto:
            return AutoBudget()
        return None if memory_budget is None else parse_budget(memory_budget)
    if not (is_auto or memory_budget is None):
        raise ValueError(
            f"`device_memory` is the total from which `memory_budget='auto'` is worked out, so it "
            f"cannot go with `memory_budget={memory_budget!r}`. Give one of them."
        )
    number, unit = _read("device_memory", device_memory, _SIZES, tuple(_UNITS))
    if not unit and number < _FEWEST_BARE_BYTES:
        raise ValueError(f"`device_memory={device_memory!r}` needs a unit, as in '{number:g}GiB'.")
    return AutoBudget(int(number * _UNITS[unit]))


def parse_budget(value: object) -> Budget:
    """Read a ``memory_budget`` that is a size or a share."""
    number, unit = _read("memory_budget", value, _BUDGETS, (*_UNITS, "%"))
    if unit == "%":
        if number > 100:
            raise ValueError(
                f"`memory_budget` is a share of the peak without checkpointing, so it cannot "
                f"exceed 100%, got {value!r}."
            )
        return Budget(number / 100, is_share=True)
    if not unit and number < _FEWEST_BARE_BYTES:
        percent = number * 100 if number <= 1 else number
        share = f" For a share, write '{percent:g}%'." if percent <= 100 else ""
        raise ValueError(f"`memory_budget={value!r}` needs a unit, as in '{number:g}GiB'.{share}")
    return Budget(number * _UNITS[unit])


def _read(name: str, value: object, forms: str, units: tuple[str, ...]) -> tuple[float, str]:
    message = f"`{name}` must be {forms}, got {value!r}."
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value.lower())
        if match is None or match[2] not in units:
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
        raise ValueError(f"`{name}` must be positive and finite, got {value!r}.")
    return number, unit


def format_bytes(size: int) -> str:
    """Write a size in the largest unit that suits it."""
    for unit, scale in (("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
