"""Choosing how hard to compress: by the optimizers and the losses or, if asked, by the link."""

import logging
import time
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.timing import Timing

Level: TypeAlias = Literal["sparse", "quantized", "dense"]
Losses: TypeAlias = Literal["one", "several"]

_LOG = logging.getLogger(__name__)

_SETTLING_STEPS, _TRIAL_STEPS = 3, 5
# As shares of a step. Sparse steps cost time too, and it takes a few more of them.
_WORTH_QUANTIZING, _WORTH_SPARSIFYING = 0.05, 0.25


def level_for(step: float, dense: float, quantized: float) -> Level:
    """The mildest that hides the wait, given a step's own time and what these levels add to it."""
    if dense <= quantized + _WORTH_QUANTIZING * step:
        return "dense"
    return "quantized" if quantized <= _WORTH_SPARSIFYING * step else "sparse"


class LevelChoice:
    """All ranks hear the same of their optimizers and losses, and pool their times.

    Attributes:
        optimizers: How many train the model, if all are known to train well sparse. Otherwise 0.
    """

    def __init__(self, setting: Level | Literal["auto"] | None, peers: Peers) -> None:
        self._setting, self._peers, self.optimizers = setting, peers, 0
        self._losses: Losses | None = None
        self._measured: Level | None = None
        self._trials: list[tuple[float, float, float]] = []
        self._last_step = time.perf_counter()

    @property
    def level(self) -> Level:
        """That of the next step. "auto" is quantized until it has measured."""
        if self._setting is not None and self._setting != "auto":
            return self._setting
        wanted: Level = "sparse" if self._setting is None else self._measured or "quantized"
        has_one_loss = self._losses == "one" or (self._losses is None and self.optimizers == 1)
        is_safe = wanted != "sparse" or (self.optimizers and has_one_loss)
        return wanted if is_safe else "quantized"

    def note_losses(self, losses: Losses) -> None:
        """Hear whether a backward pass served all optimizers. If not, that holds for good."""
        self._losses = "several" if self._losses == "several" else losses

    def note_step(self, timing: Timing | None) -> None:
        """Hear of a clean, compressed step. Call it on all ranks."""
        if self._setting != "auto" or self._measured is not None:
            return
        before, self._last_step = self._last_step, time.perf_counter()
        timing = timing or Timing(0, 0)
        own = timing.wait_ms + timing.compute_ms
        self._trials.append(
            (1e3 * (self._last_step - before) - own, timing.dense_wait_ms or 0, own)
        )
        if len(self._trials) < _SETTLING_STEPS + _TRIAL_STEPS:
            return
        ranks = self._peers.everyone.table(np.median(self._trials[_SETTLING_STEPS:], axis=0))
        # The slowest rank waits only for the link.
        step, dense, quantized = ranks[ranks[:, 0].argmax()].tolist()
        self._measured = level_for(step, dense, quantized)
        if not self._peers.everyone.rank:
            message = (
                "Gradient compression has chosen level='%s'. A step takes %.1f ms, to which dense "
                "gradients would add %.1f ms on this link, and quantized ones %.1f ms."
            )
            _LOG.warning(message, self.level, step, dense, quantized)

    def state_dict(self) -> dict[str, str | None]:
        """What has been found out. The setting itself comes from the resumed run's code."""
        return {"measured": self._measured, "losses": self._losses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``."""
        self._measured, self._losses, self._trials = state["measured"], state["losses"], []


def is_intact(state: Mapping[str, Any]) -> bool:
    """Whether a ``LevelChoice`` could have saved this."""
    is_level = state["measured"] in (None, *get_args(Level))
    return is_level and state["losses"] in (None, *get_args(Losses))
