"""Putting off SIGTERM and SLURM's requeue signal until all ranks are between two batches.

Python runs a handler wherever a rank happens to be. Lightning's would communicate or save from
there: inside a backward pass, a rehearsal or an optimizer's step, and elsewhere on each rank.
"""

import signal
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from lightning.pytorch import Trainer

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.peers import Peers, world_group
from lightning_efficient.trainer.namespaces import sigterm_exception

# Asking all ranks makes each wait for the slowest, so that is done only this often. A signal to
# rank 0 needs no asking: like Lightning, it broadcasts one flag for each training batch.
_POLL_SECONDS, _POLL_VALIDATION_BATCHES = 3.0, 8

_DEFERRING: WeakSet[Trainer] = WeakSet()


def defer_signals(trainer: Trainer) -> None:
    """Call this in ``setup``, before Lightning registers its handlers. It lasts for one ``fit``."""
    if trainer not in _DEFERRING:
        _DEFERRING.add(trainer)
        _DeferredSignals(trainer)


class _DeferredSignals:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._patches = trainer, Patches()
        self._peers = Peers(world_group())
        self._sigterms = self._requeues = self._requeues_agreed = self._requeues_done = 0
        self._validation_batches, self._next_poll = 0, time.monotonic() + _POLL_SECONDS
        connector, fit_loop = lightning_loops.signal_connector(trainer), trainer.fit_loop
        self._requeue = getattr(connector, lightning_loops.ON_REQUEUE)
        self._patches.replace(connector, lightning_loops.ON_SIGTERM, self._note_sigterm)
        self._patches.replace(connector, lightning_loops.ON_REQUEUE, self._note_requeue)
        self._patches.replace(fit_loop.epoch_loop, lightning_loops.BROADCAST_SIGTERM, self._ignore)
        self._patches.wrap(fit_loop.epoch_loop, "on_advance_end", self._end_batch)
        self._patches.wrap(fit_loop, "on_advance_end", self._end_epoch)
        self._patches.wrap(trainer.strategy, "validation_step", self._validation_step)
        self._patches.wrap(fit_loop.epoch_loop.val_loop, "on_run_end", self._end_validation)
        self._patches.wrap(connector, "teardown", self._teardown)

    def _note_sigterm(self, *_: object) -> None:
        self._sigterms += 1
        # A launcher signals a loader's workers too, and torch would raise as soon as one has died.
        # Lightning puts the earlier handler back.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _note_requeue(self, *_: object) -> None:
        self._requeues = self._requeues_done + 1

    def _ignore(self) -> None:
        """Stands in for Lightning's own broadcast."""

    def _end_batch(self, original: Callable[..., None], *args: Any) -> None:
        is_due = self._sigterms > 0 or self._requeues > self._requeues_done
        if self._trainer.world_size > 1:
            flag = self._tensor(is_due or time.monotonic() > self._next_poll)
            is_due = bool(self._peers.broadcast(flag))
        if is_due:
            self._poll()
        self._end(original, *args)
        # From a save after an epoch's last batch, Lightning would resume with a batch too many.
        if not lightning_loops.ends_epoch(self._trainer):
            self._save_and_requeue()

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self._end(original)
        self._poll()
        self._act()

    def _end(self, original: Callable[..., None], *args: Any) -> None:
        """End a batch or an epoch, which is where Lightning raises after SIGTERM."""
        try:
            original(*args)
        except SystemExit:
            if self._trainer.received_sigterm:
                self._save_and_requeue()  # if both have come, there is no later chance
            raise

    def _validation_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._trainer.world_size == 1 or not self._validation_batches % _POLL_VALIDATION_BATCHES:
            self._poll(is_validating=True)
            self._act()
        self._validation_batches += 1
        return original(*args, **kwargs)

    def _end_validation(self, original: Callable[[], Any]) -> Any:
        """Ranks may have different numbers of batches, so answer those that are not yet done."""
        while self._poll():
            self._act()
        self._validation_batches = 0
        return original()

    def _poll(self, *, is_validating: bool = False) -> bool:
        """Agree on the signals that any rank has had. Return whether any is still validating."""
        news = [self._sigterms, self._requeues, is_validating]
        if self._trainer.world_size > 1:
            news = self._peers.max(self._tensor(*news)).tolist()
        lightning_loops.signal_connector(self._trainer).received_sigterm |= news[0] > 0
        self._requeues_agreed = news[1]
        self._next_poll = time.monotonic() + _POLL_SECONDS
        return bool(news[2])

    def _act(self) -> None:
        self._save_and_requeue()
        if self._trainer.received_sigterm:
            raise sigterm_exception(self._trainer)

    def _save_and_requeue(self) -> None:
        if self._requeues_agreed > self._requeues_done:
            environment: Any = getattr(self._trainer.strategy, "cluster_environment", None)
            self._requeue(getattr(environment, "requeue_signal", "SIGUSR1"), None)
            self._requeues_done = self._requeues_agreed

    def _teardown(self, original: Callable[[], None]) -> None:
        self._patches.restore()
        _DEFERRING.discard(self._trainer)
        if self._sigterms and not self._trainer.interrupted:  # it came as training ended
            lightning_loops.signal_connector(self._trainer).received_sigterm = True
        original()

    def _tensor(self, *numbers: int) -> torch.Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=self._trainer.strategy.root_device)
