"""Keeping what a splitter has learnt of a loss from one call of ``accumulate`` to the next."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.torch_wrappers import is_lightning_module
from lightning_efficient._shared.context import context_of, unwrap
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.splitting.held_logs import HeldLogs
from lightning_efficient.accumulation.splitting.logged import Logs
from lightning_efficient.accumulation.splitting.splitter import Splitter
from lightning_efficient.accumulation.splitting.trial import referred_to_by

_SPLITTERS, _REFERRED = "lightning_efficient_splitters", "lightning_efficient_referred"


def code_of(function: Any) -> object:
    """What stays the same in a function that each step defines anew. Other values are their own."""
    while isinstance(function, partial):
        function = function.func
    if not callable(function):
        return repr(function)
    return getattr(inspect.unwrap(function), "__code__", type(function))


class LastingSplitter:
    """A ``Splitter`` for one loss, which uses the functions of whichever call it serves."""

    def __init__(self, module: nn.Module, loss_fn: Callable[..., Any], settings: Settings) -> None:
        self._module, self._call = module, dict[str, Any]()
        owners = (each for each in (module, *_state_of(loss_fn)) if isinstance(each, nn.Module))
        self._logs = next(map(HeldLogs, filter(is_lightning_module, owners)), None)
        functions: dict[str, Any] = {
            name: partial(self._forward, name)
            for name in ("weight", "split")
            if callable(getattr(settings, name))
        }
        self.splitter = Splitter(
            module,
            partial(self._forward, "parameters"),
            replace(settings, **functions),
            self._logs.recording if self._logs else lambda: nullcontext(Logs()),
        )

    @contextmanager
    def serving(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any],
        settings: Settings,
        parameters: Callable[[], Sequence[Tensor]],
    ) -> Iterator[None]:
        """Surrounds one call."""
        context, patches = context_of(self._module), Patches()
        with context.together():
            earlier = context.group
        ddp = unwrap(model).ddp
        is_hidden = ddp is not None and unwrap(self._module).ddp is None
        self._call = {"weight": settings.weight, "split": settings.split, "parameters": parameters}
        try:
            if ddp is not None and is_hidden:  # the splitter knows only the bare module
                context.group = ddp.process_group
            # A check or a new attempt rewinds all that the module holds.
            patches.replace(self._module, _REFERRED, [*filter(self._is_apart, _state_of(loss_fn))])
            yield
        finally:
            patches.restore()
            self._call = {}
            if is_hidden:
                context.group = earlier

    def replay(self, logs: Logs) -> None:
        """Make the calls of ``self.log`` that were held back."""
        if self._logs is not None:
            self._logs.replay(logs)

    def _forward(self, name: str, *args: Any) -> Any:
        return self._call[name](*args)

    def _is_apart(self, state: Any) -> bool:
        return not (isinstance(state, nn.Module) and self._module in state.modules())


class _Splitters:
    """They refer to their module, so only the module itself can keep them without living for ever.

    A copy or a pickle of the module has None in this place.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.by_key = module, dict[object, LastingSplitter]()

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter(()), None)


def splitter_for(
    module: nn.Module, loss_fn: Callable[..., Any], settings: Settings
) -> LastingSplitter:
    """The one that has served this loss with these settings, or else a new one."""
    kept = vars(module).get(_SPLITTERS)
    if kept is None or kept.module is not module:  # as after a shallow copy
        Patches().replace(module, _SPLITTERS, kept := _Splitters(module))
    if (key := tuple(map(code_of, (loss_fn, *vars(settings).values())))) not in kept.by_key:
        kept.by_key[key] = LastingSplitter(module, loss_fn, settings)
    splitter: LastingSplitter = kept.by_key[key]
    return splitter


def _state_of(loss_fn: Callable[..., Any]) -> Iterator[Any]:
    """What a loss function may change beside its model, such as a criterion or a list of losses."""
    return (each for each in referred_to_by(loss_fn) if isinstance(each, nn.Module | list | dict))
