"""What the parts of a batch log, and the rules by which that joins into the whole's value."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor


class LogKey(NamedTuple):
    """A name, and how often the step has logged it before.

    Attributes:
        is_size: This is the call's ``batch_size``.
        is_output: The step has returned it, which needs the same rules as a log.
    """

    name: str
    repeat: int
    is_size: bool = False
    is_output: bool = False


class Logged(NamedTuple):
    """A value that the step has logged.

    Attributes:
        value: None if it need not be joined.
        rule: That which the call itself suggests, if any.
        call: Whatever the logger needs to make the call later.
    """

    value: Tensor | float | None
    rule: str | None = None
    call: Any = None


Logs: TypeAlias = dict[LogKey, Logged]
Recorder: TypeAlias = Callable[[], AbstractContextManager[Logs]]
"""Holds back what is logged inside, and collects it."""


class LoggedPart(NamedTuple):
    """A part's logs, its loss and that loss's factor in the whole's, and its samples."""

    logs: Logs
    loss: Tensor | None
    factor: float
    samples: int


def candidates(key: LogKey, parts: Sequence[LoggedPart]) -> dict[str, float]:
    """The whole's value by each rule. The first is the best guess without a check."""
    own = [part for part in parts if part.logs.get(key, Logged(None)).value is not None]
    if not own:
        return {}
    values = [float(part.logs[key].value or 0) for part in own]
    factors, samples = [part.factor for part in own], [part.samples for part in own]
    sizes = [part.logs.get(key._replace(is_size=True), Logged(None)).value for part in own]
    found = {
        "batch_size": _mean(values, [float(size or 0) for size in sizes]),
        "divisor": _mean(values, factors),
        "samples": _mean(values, samples),
        "loss": sum(value * x for value, x in zip(values, factors, strict=True) if x),
        "sum": sum(values),
        "max": max(values),
        "min": min(values),
        "last": values[-1],
        "norm": math.hypot(*values),
        "root": math.sqrt(_mean([value * value for value in values], factors)),
        "perplexity": math.exp(_mean(list(map(_log, values)), factors)),
    }
    if None in sizes or key.is_size:
        del found["batch_size"]
    if all(x.loss is not None and float(x.loss) == y for x, y in zip(own, values, strict=True)):
        guess = "loss"
    elif key.is_size and len(set(values)) == 1 < len(set(samples)):
        guess = "last"
    else:
        is_mean = math.isclose(sum(part.factor for part in parts), 1)
        guess = "batch_size" if "batch_size" in found else "divisor" if is_mean else "samples"
        guess = own[-1].logs[key].rule or guess
    return {guess: found[guess]} | found


def joined_logs(
    parts: Sequence[LoggedPart], rules: Mapping[LogKey, Collection[str]]
) -> tuple[Logs, set[Hashable]]:
    """The whole's logs, and signs of the keys whose remaining rules disagree.

    ``rules`` has those that a check has left, for the keys that it has seen.
    """
    logs, doubts = Logs(), set[Hashable]()
    for key, last in keys_of(parts).items():
        if found := candidates(key, parts):
            left = [value for rule, value in found.items() if rule in rules.get(key, ())]
            value = next(iter(left or found.values()))
            if not left or not all(math.isclose(value, x, rel_tol=1e-4) for x in left):
                doubts.add((key, frozenset(rules.get(key, ()))))
            # These keep the step's own types, which a rank whose batch ran whole may send too.
            is_synced = key.is_size or key.is_output or (last.call or {}).get("sync_dist")
            last = last._replace(value=_like(last.value, value, is_synced=bool(is_synced)))
        logs[key] = last
    return logs, doubts


def keys_of(parts: Iterable[LoggedPart]) -> Logs:
    """Each key that any part has logged, with its last entry."""
    return {key: entry for part in parts for key, entry in part.logs.items()}


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    """A value without weight may be NaN, so it is left out, unless all are."""
    if not (total := sum(weights)):
        return values[-1]
    return sum(value * (x / total) for value, x in zip(values, weights, strict=True) if x)


def _log(value: float) -> float:
    return math.log(value) if value > 0 else math.nan


def _like(model: Any, value: float, *, is_synced: bool) -> Tensor | float:
    is_float = model.is_floating_point() if isinstance(model, Tensor) else isinstance(model, float)
    value = round(value, 6) if is_synced and not is_float else value  # such as a mean of ones
    is_whole = not is_float and value % 1 == 0
    if isinstance(model, Tensor):
        keeps_dtype = (is_synced or model.element_size() > 2) and (is_float or is_whole)
        return (model if keeps_dtype else model.float()).new_full((), value)
    return int(value) if is_whole else value
