"""Following an optimizer's steps, and giving it other settings while it updates the weights."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

Closure = Callable[..., Any]
Listener = Callable[[Optimizer], None]


class StepHooks:
    """Hooks around the *update*: the part of a step that moves the weights.

    A closure is no part of it, since Lightning runs the whole training step in that.

    Args:
        before_update: Called after each call of the closure, or before a step that has none.
        after_step: Called when the step has returned.
        before_closure: Called before each call of the closure.
        check_closure: Returns what to call in place of a step's closure.
        override: From a parameter group's index and settings, to those that replace them for one
            update. Schedulers, loggers and checkpoints go on seeing the user's values.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        before_update: Listener,
        after_step: Listener,
        before_closure: Listener = lambda _: None,
        check_closure: Callable[[Optimizer, Closure], Closure] | None = None,
        override: Callable[[int, Mapping[str, Any]], Mapping[str, Any]] | None = None,
    ) -> None:
        self._before_update, self._after_step = before_update, after_step
        self._before_closure, self._check_closure = before_closure, check_closure
        self._override = override
        self._originals: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each with its group
        self._handles = [
            optimizer.register_step_pre_hook(self._pre_hook),
            optimizer.register_step_post_hook(self._post_hook),
        ]
        if override:
            self._handles.append(optimizer.register_state_dict_post_hook(self._save_originals))

    def remove(self) -> None:
        """Leave the optimizer as it was."""
        self._restore()
        for handle in self._handles:
            handle.remove()

    def _pre_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def wrap(closure: Closure) -> Closure:
            checked = self._check_closure(optimizer, closure) if self._check_closure else closure

            def outside_update(*args: Any, **kwargs: Any) -> Any:
                self._restore()
                self._before_closure(optimizer)
                result = checked(*args, **kwargs)
                self._begin_update(optimizer)
                return result

            return outside_update

        return wrap_closure(wrap, args, kwargs) or self._begin_update(optimizer)

    def _post_hook(self, optimizer: Optimizer, *_: object) -> None:
        self._restore()
        self._after_step(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin_update(self, optimizer: Optimizer) -> None:
        self._before_update(optimizer)
        if self._override is None:
            return
        self._restore()  # in case the previous step raised, or a subclass steps its base class
        for index, group in enumerate(optimizer.param_groups):
            changes = self._override(index, group)
            self._originals.append((group, {key: group[key] for key in changes}))
            group.update({key: _like(group[key], value) for key, value in changes.items()})

    def _restore(self) -> None:
        while self._originals:
            group, settings = self._originals.pop()
            group.update(settings)

    def _save_originals(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """A signal can save a checkpoint in the middle of an update."""
        originals = {id(group): settings for group, settings in self._originals}
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
            saved.update(originals.get(id(group), {}))


def wrap_closure(
    wrap: Callable[[Closure], Closure], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A step's arguments, the optimizer first, with the closure wrapped. None if it has none."""
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(closure)}
    return None


def refuse_unknown_scaler(consequence: str, functions: str) -> None:
    """Call this before an update for which no scaler is known. One would be making this step.

    Args:
        consequence: What would go wrong, for the error's message.
        functions: Those that take the scaler.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    steps = (frame for frame in frames if frame.f_code is GradScaler.step.__code__)
    if any(frame.f_locals["self"].is_enabled() for frame in steps):
        raise ValueError(
            f"A GradScaler steps this optimizer, but compression does not know it, and would "
            f"{consequence}. Pass it as `scaler=` to {functions}. Under a Trainer, use "
            "`precision='16-mixed'` or `LossScalingPrecision` instead of a scaler of your own."
        )


def _like(old: Any, new: Any) -> Any:
    """Settings that are tensors, as for CUDA graphs, stay tensors."""
    if isinstance(old, tuple | list):
        return tuple(map(_like, old, new))
    is_lost = isinstance(old, Tensor) and not isinstance(new, Tensor)
    return torch.full_like(old, new) if is_lost else new
