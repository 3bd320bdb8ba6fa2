"""Making ``self.log`` see one batch when ``training_step`` runs on its parts."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Number
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.torch_ops import version as version_of
from lightning_efficient.accumulation.graph import loss_in
from lightning_efficient.accumulation.splitting.results import BatchResult, weighted_mean
from lightning_efficient.accumulation.splitting.splitter import PartStep

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
_ARGUMENTS = list(inspect.signature(LightningModule.log).parameters)[1:]


class _Call(NamedTuple):
    part: int
    value: Any  # as it was then
    version: int
    arguments: dict[str, Any]


def logging_once(
    module: LightningModule, step: Callable[[Any], Any], run: Callable[[PartStep], BatchResult]
) -> BatchResult:
    """Hold the parts' calls back, and make each once. ``sync_dist`` then matches on all ranks."""
    logs, patches = _PartLogs(), Patches()

    def run_part(index: int, part: Any) -> Any:
        logs.begin_part(index)
        return step(part)

    patches.replace(module, "log", logs.record)
    try:
        whole = run(run_part)
    finally:
        patches.restore()
    logs.replay(module.log, whole)
    return whole


class _PartLogs:
    def __init__(self) -> None:
        self._calls: defaultdict[tuple[str, int], list[_Call]] = defaultdict(list)
        self._part, self._repeats = 0, Counter[str]()

    def begin_part(self, index: int) -> None:
        """Part 0 starts the batch over."""
        self._part, self._repeats = index, Counter()
        if index == 0:
            self._calls.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def record(self, *args: Any, **kwargs: Any) -> None:
        """Stands in for ``self.log``."""
        arguments = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        name, value = arguments["name"], arguments["value"]
        version = 0
        if isinstance(value, Tensor):  # a graph would keep the part's memory
            arguments["value"] = value.detach()
            value, version = value.detach().clone(), version_of(value)
        elif not isinstance(value, Number):
            value = lightning_loops.step_value(value)
            value = value.detach() if isinstance(value, Tensor) else None
        self._calls[name, self._repeats[name]].append(_Call(self._part, value, version, arguments))
        self._repeats[name] += 1

    def replay(self, log: Callable[..., None], whole: BatchResult) -> None:
        """Log each value as the whole batch would have."""
        for calls in self._calls.values():
            # Any later parts were repeats, which kept this rank in step with the others.
            if own := [call for call in calls if call.part < len(whole.parts)]:
                log(**_merged(own, whole))
        self._calls.clear()


def _merged(calls: Sequence[_Call], whole: BatchResult) -> dict[str, Any]:
    arguments, parts = calls[-1].arguments, [whole.parts[call.part] for call in calls]
    weights = [part.divisor for part in parts]
    sizes: list[Any] = [call.arguments.get("batch_size") for call in calls]
    is_constant = len(set(sizes)) == 1 and len({part.samples for part in parts}) > 1
    if None not in sizes and not is_constant:
        arguments, weights = arguments | {"batch_size": sum(sizes)}, sizes
    values, last = [call.value for call in calls], arguments["value"]
    if not isinstance(last, Tensor | Number):  # a metric, whose own state has seen every part
        if all(isinstance(value, Tensor) for value in values):
            lightning_loops.set_step_value(last, weighted_mean(values, weights))
        return arguments
    how = arguments.get("reduce_fx", "mean")
    if len(calls) == len(whole.parts) == 1:
        value = values[0]
    elif _is_loss(calls, whole):
        value = loss_in(whole.output)
    elif combine := _REDUCTIONS.get(getattr(how, "__name__", str(how)).lower()):
        value = reduce(combine, map(torch.as_tensor, values))
        value = value if isinstance(last, Tensor) else value.item()
    else:
        value = weighted_mean(values, weights)
    return arguments | {"value": value}


def _is_loss(calls: Sequence[_Call], whole: BatchResult) -> bool:
    """Whether each part that returned a loss logged that very tensor, and did not add to it."""
    logged = {
        call.part: tensor
        for call in calls
        if isinstance(tensor := call.arguments["value"], Tensor)
        and version_of(tensor) == call.version
    }
    losses = {index: loss_in(part.output) for index, part in enumerate(whole.parts)}
    return whole.output is not None and all(
        index in logged and logged[index].data_ptr() == loss.data_ptr()
        for index, loss in losses.items()
        if loss is not None
    )
