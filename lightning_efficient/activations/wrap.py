"""Making modules recompute their activations, and undoing that."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from lightning_efficient import _private
from lightning_efficient._selectors import Selectors
from lightning_efficient.activations.blocks import check_modules, choose_blocks
from lightning_efficient.activations.recompute import Recomputation, nesting
from lightning_efficient.activations.selective import KeptResults, OperatorKey

Choice: TypeAlias = frozenset[OperatorKey] | None
"""The operators whose results a block keeps while it recomputes the rest. None keeps all."""

KEEP: Choice = None
RECOMPUTE: Choice = frozenset()


class CheckpointedForward:
    """Stands in for a module's ``forward``.

    A wrapper module would rename the parameters, and a closure would tie deep copies to the
    original, so this is an object that is copied and pickled along with its module.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.shadowed: Callable[..., Any] | None = vars(module).get("forward")
        self.handles = 0
        self.recomputation: Callable[..., Recomputation] = Recomputation
        self._lazy = _is_lazy(module)
        self._stateless = all(_is_stateless(submodule) for submodule in module.modules())
        self._copy_inputs = True  # until a call has shown that the block leaves them alone
        self.choose(RECOMPUTE)

    def choose(self, choice: Choice) -> None:
        self.choice = choice
        self._kept_operators = set(choice or ())
        self._verified = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward, under the name by which ``inspect.signature`` finds it."""
        if self.shadowed is not None:
            return self.shadowed
        bound: Callable[..., Any] = type(self.module).forward.__get__(self.module)
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.choice is KEEP or not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._checkpoint(args, kwargs)
        if self._stateless and all(map(_is_immutable, (*args, *kwargs.values()))):
            # The compiler understands torch's own function, which is exact for such a call.
            forward = functools.partial(self._forward, **kwargs)
            return checkpoint(forward, *args, use_reentrant=False)
        return self._checkpoint_uncompiled(args, kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.shadowed is not None:
            return self.shadowed(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _checkpoint_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._checkpoint(args, kwargs)

    def _checkpoint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._lazy = self._lazy and _is_lazy(self.module)  # initialization must happen only once
        if self._lazy or nesting.inside_block or _private.in_function_transform():
            return self._forward(*args, **kwargs)
        kept = None
        if self._kept_operators:
            kept = KeptResults(self._kept_operators, verify=not self._verified)
        call = self.recomputation(self.module, self._forward, kept, copy_inputs=self._copy_inputs)
        output = call.run(args, kwargs)
        self._copy_inputs, self._verified = call.changed_inputs, True
        return output


class CheckpointHandle:
    """What ``checkpoint_modules`` returns. ``forwards`` has the names of the chosen modules."""

    def __init__(self, blocks: Mapping[str, nn.Module]) -> None:
        self.forwards: dict[str, CheckpointedForward] = {}
        for name, module in blocks.items():
            forward = vars(module).get("forward")
            if not isinstance(forward, CheckpointedForward):
                forward = vars(module)["forward"] = CheckpointedForward(module)
            forward.handles += 1
            self.forwards[name] = forward

    def remove(self) -> None:
        """Restore the modules, except those that another handle still checkpoints."""
        for forward in self.forwards.values():
            forward.handles -= 1
            # Whoever has wrapped the forward since then still calls this one.
            forward.choose(RECOMPUTE if forward.handles else KEEP)
            attributes = vars(forward.module)
            if not forward.handles and attributes.get("forward") is forward:
                del attributes["forward"]
                if forward.shadowed is not None:
                    attributes["forward"] = forward.shadowed
        self.forwards = {}


def checkpoint_modules(model: nn.Module, modules: Selectors | None = None) -> CheckpointHandle:
    """Make submodules of ``model`` recompute their activations during the backward pass.

    Gradients, buffers, random state and parameter names stay those of the unwrapped model.

    Args:
        model: The model, which is changed in place.
        modules: Module classes and name globs. None finds the repeated blocks.

    Returns:
        A handle whose ``remove()`` restores the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, got {model!r}.")
    return CheckpointHandle(choose_blocks(model, check_modules(modules)))


def _is_lazy(module: nn.Module) -> bool:
    return any(map(is_lazy, (*module.parameters(), *module.buffers())))


def _is_stateless(module: nn.Module) -> bool:
    fields = (*vars(module).values(), *module.buffers(recurse=False))
    is_metric = hasattr(module, "metric_state")
    return not (is_metric or any(isinstance(f, torch.Tensor | torch.Generator) for f in fields))


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    # A tuple, because the compiler of torch 2.9 cannot trace a union of types.
    return value is None or isinstance(value, (torch.Tensor, bool, int, float, str))
