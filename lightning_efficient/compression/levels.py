"""Choosing how hard to compress: by the optimizers and the losses or, if asked, by the link."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.timing import Timing

Level: TypeAlias = Literal["sparse", "quantized", "dense"]
Losses: TypeAlias = Literal["one", "several"]

_LOG = logging.getLogger(__name__)

_SETTLING_STEPS, _TRIAL_STEPS = 3, 5
# As shares of a step. Compression costs time itself, and sparse training may take more steps.
_HIDDEN_WAIT, _WORTH_QUANTIZING, _WORTH_SPARSIFYING = 0.15, 0.05, 0.25
_LEAST_GAIN_MS = 2.0  # about what compression's Python takes, however small the model
_TOO_SLOW_TO_TRY = 0.25  # seconds of a dense step on the link


def hides_dense(step: float, dense: float) -> bool:
    """Whether compression is not worth a trial, given a step's own time and what dense adds."""
    return dense <= max(_HIDDEN_WAIT * step, _LEAST_GAIN_MS)


def level_for(step: float, dense: float, quantized: float) -> Level:
    """The mildest that hides the wait, given a step's own time and what these levels add to it."""
    if dense <= quantized + _WORTH_QUANTIZING * step:
        return "dense"
    return "quantized" if quantized <= _WORTH_SPARSIFYING * step else "sparse"


class LevelChoice:
    """All ranks hear the same of their optimizers and losses, and pool their times.

    "auto" times dense steps first, so that on a fast link nothing is ever compressed. If they wait
    too long, it times quantized ones.

    Args:
        dense_seconds: How long the link test says that a dense gradient travels.

    Attributes:
        optimizers: How many train the model, if all are known to train well sparse. Otherwise 0.
        group: All ranks that follow this choice.
        on_refusal: If it is set, under "auto", it hears of what ``refuse`` would raise.
    """

    def __init__(
        self, setting: Level | Literal["auto"] | None, peers: Peers, dense_seconds: float
    ) -> None:
        self._setting, self._peers, self.optimizers = setting, peers, 0
        self.group = peers.everyone.group
        self.on_refusal: Callable[[ValueError], None] | None = None
        self._losses: Losses | None = None
        self._measured: Level | None = None
        is_slow = setting == "auto" and self._on_slowest_rank([dense_seconds])[0] > _TOO_SLOW_TO_TRY
        self._on_trial: Level = "quantized" if is_slow else "dense"
        self._trials: list[tuple[float, float, float]] = []
        self._dense_ms, self._last_step = 0.0, time.perf_counter()

    @property
    def is_timing_dense(self) -> bool:
        """Whether the level is dense only for a trial."""
        return self._setting == "auto" and self._measured is None and self._on_trial == "dense"

    @property
    def is_dense_for_good(self) -> bool:
        """Whether nothing more will be held back."""
        return self.level == "dense" and not self.is_timing_dense

    @property
    def knows_losses(self) -> bool:
        """Whether it has heard if there is one loss."""
        return self._losses is not None

    @property
    def level(self) -> Level:
        """That of the next step."""
        if self._setting is not None and self._setting != "auto":
            return self._setting
        wanted: Level = "sparse" if self._setting is None else self._measured or self._on_trial
        has_one_loss = self._losses == "one" or (self._losses is None and self.optimizers == 1)
        is_safe = wanted != "sparse" or (self.optimizers and has_one_loss)
        return wanted if is_safe else "quantized"

    def refuse(self, error: ValueError) -> None:
        """Raise for what compression cannot follow, or turn dense for good. Call on all ranks."""
        if self.on_refusal is None:
            raise error
        if not self.is_dense_for_good:
            self._measured = "dense"
            self.on_refusal(error)

    def note_losses(self, losses: Losses) -> None:
        """Hear whether a backward pass served all optimizers. If not, that holds for good."""
        self._losses = "several" if self._losses == "several" else losses

    def note_step(self, timing: Timing | None) -> None:
        """Hear of a clean step. Call it on all ranks."""
        if self._setting != "auto" or self._measured is not None:
            return
        before, self._last_step = self._last_step, time.perf_counter()
        timing = timing or Timing(0, 0)
        own = timing.wait_ms + timing.compute_ms
        dense = timing.wait_ms if self._on_trial == "dense" else timing.dense_wait_ms or 0
        self._trials.append((1e3 * (self._last_step - before) - own, dense, own))
        is_over = len(self._trials) >= _SETTLING_STEPS + _TRIAL_STEPS
        if self._on_trial == "dense" and len(self._trials) > 1:
            self._judge_dense(is_over=is_over)
        elif is_over:
            self._judge_quantized()

    def state_dict(self) -> dict[str, str | None]:
        """What has been found out. The setting itself comes from the resumed run's code."""
        return {"measured": self._measured, "losses": self._losses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``."""
        self._measured, self._losses, self._trials = state["measured"], state["losses"], []

    def _judge_dense(self, *, is_over: bool) -> None:
        """By the least wait, since neither a pause nor a slow rank must start compression."""
        ranks = self._peers.everyone.table(np.min(self._trials[1:], axis=0))
        step, dense = float(ranks[:, 0].max()), float(ranks[:, 1].min())
        if is_over and hides_dense(step, dense):
            self._choose("dense", step, f"{dense:.1f} ms")
        elif is_over or dense > max(step, 10 * _LEAST_GAIN_MS):
            self._on_trial, self._trials, self._dense_ms = "quantized", [], dense

    def _judge_quantized(self) -> None:
        medians = np.median(self._trials[_SETTLING_STEPS:], axis=0)
        step, estimate, quantized = self._on_slowest_rank(medians)
        dense = max(self._dense_ms, estimate)
        added = f"{dense:.1f} ms, and quantized ones {quantized:.1f} ms"
        self._choose(level_for(step, dense, quantized), step, added)

    def _on_slowest_rank(self, times: ArrayLike) -> list[float]:
        """The times of the rank whose first is the longest, and which waits only for the link."""
        ranks = self._peers.everyone.table(times)
        own: list[float] = ranks[ranks[:, 0].argmax()].tolist()
        return own

    def _choose(self, level: Level, step: float, added: str) -> None:
        self._measured = level
        if not self._peers.everyone.rank:
            message = (
                "Gradient compression has chosen level='%s'. A step takes %.1f ms, to which dense "
                "gradients add %s."
            )
            _LOG.warning(message, self.level, step, added)


def is_intact(state: Mapping[str, Any]) -> bool:
    """Whether a ``LevelChoice`` could have saved this."""
    is_level = state["measured"] in (None, *get_args(Level))
    return is_level and state["losses"] in (None, *get_args(Losses))
