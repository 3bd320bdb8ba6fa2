"""Taking an open accumulation window, and the size of its parts, to a checkpoint and back."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from lightning.pytorch import Trainer

from lightning_efficient._shared.context import context_of
from lightning_efficient.accumulation.splitting.splitter import Splitter
from lightning_efficient.accumulation.window import Window
from lightning_efficient.trainer.namespaces import rank_zero_warn
from lightning_efficient.trainer.run import step_context


class WindowSaver:
    """Brings the ranks to one state that stands for them all, and puts a loaded one in place.

    Attributes:
        has_peers: Whether other ranks hold a part of the window.
        is_sharded: Whether this rank holds only shards of its gradients.
    """

    def __init__(self, trainer: Trainer, window: Window) -> None:
        self._trainer, self._window = trainer, window
        self._device = trainer.strategy.root_device
        self._context = context_of(trainer.lightning_module)
        self._loaded: Mapping[str, Any] | None = None  # until the number of ranks is known
        self.has_peers = self.is_sharded = False

    def save(self, *, may_communicate: bool, in_backward: bool) -> dict[str, Any] | None:
        """As much of the open window as can be had."""
        if self._loaded is not None:
            return dict(self._loaded)
        if not self._window.is_open:
            return None
        if may_communicate:
            self.share_window()
        is_lost = in_backward or (self.is_sharded and not self._window.is_shared)
        if is_lost or (self.has_peers and not self._window.is_shared):
            lacking = "the unfinished window" if is_lost else "the other ranks' part of it"
            rank_zero_warn(
                f"This checkpoint is written after an interruption inside an accumulation window. "
                f"It lacks the gradients of {lacking}."
            )
        if is_lost or not self._window.micro_batches:
            return None
        return self._window.state_dict()

    def load(self, state: Mapping[str, Any] | None) -> None:
        """Empty the window, and keep a saved one for ``resume``."""
        self._window.reduction.discard()
        self._window.clear()
        self._loaded = state

    def resume(self) -> None:
        """Put a loaded window in place, if one is waiting."""
        if self._loaded is not None:
            with (context := step_context(self._trainer)).together():
                self._window.load_state_dict(self._loaded, context.world_size)
            self._loaded = None

    def share_window(self) -> None:
        """Have all ranks adopt the mean of their windows. Call it on all of them."""
        # A shard can be saved only as part of the whole, even if replicas take their steps apart.
        with self._context.together() if self.is_sharded else nullcontext():
            self._window.share(self._device)

    def share_size(self, splitter: Splitter | None) -> None:
        """All ranks take the smallest, and so go on as they would after resuming."""
        if splitter is not None and splitter.is_automatic:
            size = min(self._context.peers(self._device).gather([splitter.size or math.inf])[0])
            splitter.limit(None if math.isinf(size) else int(size))
