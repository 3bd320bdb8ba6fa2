"""Putting a head's products off in a plain loop, which shows nothing but its calls of modules."""

import weakref
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lightning_efficient.activations.logits.head import Head

# The hooks are plain functions, so that a copy or a pickle of the model carries no more than those.
_OWNERS: weakref.WeakKeyDictionary[nn.Module, "DeferringCalls"] = weakref.WeakKeyDictionary()


class DeferringCalls:
    """Enters ``head.deferring`` in the outermost call of a module outside the blocks.

    It holds no module, since it must last as long as they do, even if their handle is dropped.
    """

    def __init__(self, head: Head, model: nn.Module, blocks: Collection[nn.Module]) -> None:
        self._head, self._entered, self._hooks = head, ExitStack(), ExitStack()
        self._outermost: nn.Module | None = None
        inside = {each for block in blocks for each in block.modules()}
        for module in model.modules() if head.classes else ():
            if module not in inside and next(module.parameters(), None) is not None:
                _OWNERS[module] = self
                self._hooks.enter_context(module.register_forward_pre_hook(_enter))
                self._hooks.enter_context(module.register_forward_hook(_leave, always_call=True))

    def remove(self) -> None:
        """Take the hooks off."""
        self._entered.close()  # an interrupt skips the hook that would
        self._hooks.close()

    def enter(self, module: nn.Module) -> None:
        """A call begins."""
        if self._outermost is None:
            self._outermost = module
            self._entered.enter_context(self._head.deferring())

    def leave(self, module: nn.Module) -> None:
        """A call has ended."""
        if self._outermost is module:
            self._outermost = None
            self._entered.close()


def _enter(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling() and (owner := _OWNERS.get(module)):
        owner.enter(module)


def _leave(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling() and (owner := _OWNERS.get(module)):
        owner.leave(module)
