"""Giving an optimizer other settings for the moment in which it updates the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat import torch_wrappers

Changes = Callable[[Mapping[str, Any]], Mapping[str, Any]]
"""From a parameter group's settings as they stand, to those that replace them for one update."""


def innermost(optimizer: Any, *outer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the work, inside wrappers such as ZeRO's, SAM's and Lightning's."""
    held = [value for value in vars(optimizer).values() if isinstance(value, Optimizer | list)]
    candidates = [
        item for value in held for item in (value if isinstance(value, list) else [value])
    ]
    outer = (optimizer, *outer)
    inner = [each for each in candidates if isinstance(each, Optimizer) and each not in outer]
    return list(dict.fromkeys(e for each in inner for e in innermost(each, *outer))) or [optimizer]


def wrap_closures(
    optimizer: Optimizer,
    wrap: Callable[[Optimizer, Callable[..., Any]], Callable[..., Any]],
    otherwise: Callable[[Optimizer], None] = lambda _: None,
) -> RemovableHandle:
    """Replace the closure of each step, or call ``otherwise`` before a step that has none."""

    def before_step(stepped: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 and callable(args[1]):  # the first is the optimizer
            return (args[0], wrap(stepped, args[1]), *args[2:]), kwargs
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": wrap(stepped, closure)}
        return otherwise(stepped)

    return optimizer.register_step_pre_hook(before_step)


def around_update(
    optimizer: Optimizer, begin: Callable[[Optimizer], None], end: Callable[[Optimizer], None]
) -> list[RemovableHandle]:
    """Call these around the part of a step that updates the weights, which leaves a closure out."""

    def wrap(stepped: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        # Lightning runs the whole training step in this closure.
        def closure_then_begin(*args: Any, **kwargs: Any) -> Any:
            end(stepped)
            result = closure(*args, **kwargs)
            begin(stepped)
            return result

        return closure_then_begin

    return [
        wrap_closures(optimizer, wrap, begin),
        optimizer.register_step_post_hook(lambda stepped, *_: end(stepped)),
    ]


class StepOverride:
    """Swaps settings only while the optimizer updates weights.

    Schedulers, loggers and checkpoints run outside that moment, so they see the user's values.

    Args:
        plan: Asked once for each parameter group of each optimizer, at its first update.
    """

    def __init__(self, plan: Callable[[Optimizer, dict[str, Any]], Changes]) -> None:
        self._plan = plan
        self._plans: dict[tuple[Optimizer, int], Changes] = {}  # by the index of the group
        self._originals: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._adjusted: dict[str, None] = {}
        self._handles: dict[Optimizer, list[RemovableHandle]] = {}

    @property
    def adjusted(self) -> list[str]:
        """The settings that have been replaced in any update."""
        return list(self._adjusted)

    def watch(self, optimizer: Optimizer) -> None:
        """Adjust this optimizer, or those that it wraps."""
        if optimizer in self._handles:
            return
        self._handles[optimizer] = []
        for inner in innermost(optimizer):
            if torch_wrappers.takes_step_hooks(inner) and not self._handles.get(inner):
                self._handles[inner] = [
                    *around_update(inner, self._swap, lambda _: self._restore()),
                    inner.register_state_dict_post_hook(self._save_originals),
                ]

    def remove(self) -> None:
        """Leave the optimizers as they were."""
        self._restore()
        self._plans.clear()
        while self._handles:
            for handle in self._handles.popitem()[1]:
                handle.remove()

    def _save_originals(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """A signal can save a checkpoint in the middle of an update."""
        originals = {id(group): settings for group, settings in self._originals}
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
            saved.update(originals.get(id(group), {}))

    def _swap(self, optimizer: Optimizer) -> None:
        self._restore()  # in case the previous step raised, or a subclass steps its base class
        for index, group in enumerate(optimizer.param_groups):
            if (optimizer, index) not in self._plans:
                self._plans[optimizer, index] = self._plan(optimizer, group)
            changes = self._plans[optimizer, index](group)
            self._originals.append((group, {key: group[key] for key in changes}))
            self._adjusted |= dict.fromkeys(changes)
            group.update({key: _like(group[key], value) for key, value in changes.items()})

    def _restore(self) -> None:
        while self._originals:
            group, settings = self._originals.pop()
            group.update(settings)


def _like(old: Any, new: Any) -> Any:
    """Settings that are tensors, as for CUDA graphs, stay tensors."""
    if isinstance(old, tuple | list):
        return tuple(map(_like, old, new))
    is_lost = isinstance(old, Tensor) and not isinstance(new, Tensor)
    return torch.full_like(old, new) if is_lost else new
