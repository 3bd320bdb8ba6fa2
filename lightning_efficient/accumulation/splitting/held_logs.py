"""Making ``self.log`` see one batch, however often ``training_step`` runs for it."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient.accumulation.splitting.logged import Logged, LogKey, Logs


class HeldLogs:
    """Holds a step's calls back, to make each once. ``sync_dist`` then matches on all ranks."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module
        self._logs = Logs()
        # LightningModule's own, since an override may take `*args`.
        log = next(vars(each)["log"] for each in type(module).__mro__[::-1] if "log" in vars(each))
        self._arguments = list(inspect.signature(log).parameters)[1:]

    @contextmanager
    def recording(self) -> Iterator[Logs]:
        """Collect the calls that are made inside."""
        patches, earlier, self._logs = Patches(), self._logs, Logs()
        try:
            patches.replace(self._module, "log", self._record)
            yield self._logs
        finally:
            patches.restore()
            self._logs = earlier

    def replay(self, logs: Logs) -> None:
        """Make the calls, with these values."""
        for key, (value, _, arguments) in logs.items():
            if key.is_size:
                continue
            if size := logs.get(key._replace(is_size=True)):
                arguments = arguments | {"batch_size": size.value}
            if "value" not in arguments:
                arguments = arguments | {"value": value}
            elif value is not None:  # a metric, whose own state has seen every part
                lightning_loops.set_step_value(arguments["value"], value)
            self._module.log(**arguments)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record(self, *args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(self._arguments, args, strict=False)) | kwargs
        keys = (LogKey(arguments["name"], repeat) for repeat in itertools.count())
        key = next(each for each in keys if each not in self._logs)
        if (value := _number_in(arguments["value"])) is not None:
            del arguments["value"]  # whose graph would keep the part's memory
        elif arguments.get("on_step") is not False:
            value = _number_in(lightning_loops.step_value(arguments["value"]))
        how = arguments.get("reduce_fx", "mean")
        rule = getattr(how, "__name__", str(how)).lower()
        self._logs[key] = Logged(value, rule if rule in ("sum", "max", "min") else None, arguments)
        if (size := _number_in(arguments.get("batch_size"))) is not None:
            self._logs[key._replace(is_size=True)] = Logged(size, "sum")


def _number_in(value: Any) -> Any:
    """As it is now. Anything else is left for Lightning to log, or to refuse."""
    if isinstance(value, Tensor):
        return value.detach().clone() if value.numel() == 1 else None
    return value if isinstance(value, Real) else None
