"""The thresholds in force: calibrated from gradients, then moved by a rule."""

import copy
import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient._shared.saved_state import Expected, OrNone
from lightning_efficient.compression.kernels import INTO_RESIDUAL, SMALLEST_SENT, Criterion
from lightning_efficient.compression.kernels.torch_kernels import exact_root, next_second_moment
from lightning_efficient.compression.rules import (
    DEFAULT_DENSITY,
    HALF_IN_20_STEPS,
    AdaptiveThreshold,
    FixedThreshold,
    TargetDensityThreshold,
    ThresholdRule,
)
from lightning_efficient.compression.wire.layout import (
    LENGTH,
    OFFSET,
    PARAMETER,
    TILE,
    BucketGroup,
    enumerate_runs,
    to_device,
)

# A rule moves a few percent a step, so it needs hundreds of steps to follow a jump by orders of
# magnitude. A density this far from its band, for this many steps, is calibrated again instead.
_FAR = 8
_FLOOD_PATIENCE = 3
_DROUGHT_PATIENCE = 20

# While empty residuals fill up, the right threshold rises faster than a rule could follow.
_FILLING_STEPS = 20
_EARLY_STEPS = 100

# With more than two ranks: how much denser an owner's broadcast of the sums may be than a message.
_OWNER_DENSITY_FACTOR = 1.25

_SAMPLED_HITS = 4000  # which puts the density within about 2%
_LARGEST_SAMPLE = 1 << 22

_STATELESS_RULES = (FixedThreshold, AdaptiveThreshold, TargetDensityThreshold)
_CONTROL = {"threshold": float | None, "steps": int, "flooded_steps": int, "dry_steps": int}
SAVED_THRESHOLDS: Expected = {
    "sender": _CONTROL,
    "owner": _CONTROL,
    "rule": OrNone({"class": str, "state": dict}),
}


class Thresholds:
    """The senders' threshold and the owners'. All ranks hear the same densities, and so agree.

    A user's own rule is asked once a step, for the senders. The owners follow their density.
    """

    def __init__(self, rule: ThresholdRule, owner_scale: int) -> None:
        """The owners' threshold is ``owner_scale`` times what the rule gives."""
        self._rule, self._owner_scale = rule, owner_scale
        self._attributes = {name: repr(value) for name, value in _attributes(rule).items()}
        self.reset()

    def reset(self) -> None:
        """Start from the rule's first threshold."""
        self._owner_rule = _OwnerRule(self._rule)
        owner_rule = self._rule if type(self._rule) in _STATELESS_RULES else self._owner_rule
        self.sender = ThresholdControl(self._rule)
        self.owner = ThresholdControl(owner_rule, _OWNER_DENSITY_FACTOR, self._owner_scale)

    def moving_parts(self) -> list[object]:
        """The objects whose attributes ``update`` rebinds. A user's own rule is not among them."""
        return [self.sender, self.owner, self._owner_rule]

    def of(self, as_owner: bool) -> "ThresholdControl":
        """The owners' control, or the senders'."""
        return self.owner if as_owner else self.sender

    def update(self, as_owner: bool, threshold: float, density: float) -> None:
        """Hear what one round of a clean step sent."""
        heard = self.of(as_owner).update(threshold, density)
        if not as_owner:
            self._owner_rule.follow(self.sender.threshold, heard)

    def state_dict(self) -> dict[str, Any]:
        """Both thresholds, and the state of a user's own rule."""
        rule = None
        if type(self._rule) not in _STATELESS_RULES:
            rule = {"class": type(self._rule).__qualname__, "state": copy.deepcopy(self._state())}
        return {"sender": self.sender.state_dict(), "owner": self.owner.state_dict(), "rule": rule}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from ``state``, except that a fixed threshold stays as it was given."""
        if not isinstance(self._rule, FixedThreshold) or state["rule"]:
            self.sender.load_state_dict(state["sender"])
            self.owner.load_state_dict(state["owner"])
        if state["rule"] and state["rule"]["class"] == type(self._rule).__qualname__:
            saved = copy.deepcopy(state["rule"]["state"])
            if hasattr(self._rule, "load_state_dict"):
                self._rule.load_state_dict(saved)
                return
            for name, value in saved.items():
                setattr(self._rule, name, value)
                self._attributes.pop(name, None)

    def _state(self) -> Any:
        """Without a method for it, what has changed: settings come from the resumed run's code."""
        if hasattr(self._rule, "state_dict"):
            return self._rule.state_dict()
        attributes = _attributes(self._rule).items()
        changed = {k: value for k, value in attributes if repr(value) != self._attributes.get(k)}
        if unsaved := [name for name, value in changed.items() if not _is_plain(value)]:
            warnings.warn(
                f"{type(self._rule).__name__}.{unsaved[0]} changes, but is not plain data and is "
                "not saved. Give the rule `state_dict` and `load_state_dict` methods.",
                stacklevel=2,
            )
        return {name: value for name, value in changed.items() if name not in unsaved}


class ThresholdControl:
    """One threshold, and when to calibrate it rather than trust its rule."""

    def __init__(self, rule: ThresholdRule, density_factor: float = 1.0, scale: int = 1) -> None:
        """The density and the threshold are these multiples of what the rule asks for."""
        self._rule, self._density_factor, self._scale = rule, density_factor, scale
        initial_threshold = getattr(rule, "initial_threshold", None)
        self._threshold: float | None = initial_threshold and float(initial_threshold)
        self._band: tuple[float, float] | None = getattr(rule, "density_band", None)
        self._calibrates_at_first = initial_threshold is None and self._band is not None
        self._rules_density = math.sqrt(math.prod(self._band)) if self._band else DEFAULT_DENSITY
        self._steps = self._flooded_steps = self._dry_steps = 0

    @property
    def threshold(self) -> float:
        """The next step's threshold, unless it ``needs_calibration``."""
        return (self._threshold or 0.0) * self._scale

    @property
    def wanted_density(self) -> float:
        """What to calibrate to."""
        return _multiply_odds(self._rules_density, self._boost)

    @property
    def final_density(self) -> float:
        """What it calibrates to once the first steps are over."""
        return self._rules_density

    @property
    def _boost(self) -> float:
        initial_density = getattr(self._rule, "initial_density", None) or self._rules_density
        excess = initial_density / self._rules_density - 1
        return self._density_factor * (1 + excess * math.exp(-self._steps / _EARLY_STEPS))

    @property
    def needs_calibration(self) -> bool:
        """Whether the next threshold must come from the gradients."""
        if self._threshold is None:
            return True
        if self._steps < _FILLING_STEPS:
            return self._calibrates_at_first
        return self._flooded_steps >= _FLOOD_PATIENCE or self._dry_steps >= _DROUGHT_PATIENCE

    def update(self, threshold: float, density: float) -> float:
        """Hear what a clean step sent, and return the density as the rule heard it."""
        density, threshold = _multiply_odds(density, 1 / self._boost), threshold / self._scale
        if math.isinf(threshold):  # there was nothing to calibrate on
            return density
        following = float(self._rule.next_threshold(threshold, density))
        if not 0 <= following < math.inf:
            raise ValueError(
                f"{type(self._rule).__name__}.next_threshold({threshold}, {density}) returned "
                f"{following}. A threshold must be finite and at least 0."
            )
        if self.needs_calibration:
            self._flooded_steps = self._dry_steps = 0
        # A multiplicative rule could never leave an underflowed zero.
        self._threshold = following and max(following, SMALLEST_SENT)
        self._steps += 1
        if self._band:
            lowest, highest = self._band
            flood = min(highest * _FAR, (1 + highest) / 2)
            self._flooded_steps = self._flooded_steps + 1 if density > flood else 0
            self._dry_steps = self._dry_steps + 1 if density < lowest / _FAR else 0
        return density

    def state_dict(self) -> dict[str, Any]:
        """The threshold and its counts."""
        return {name: getattr(self, f"_{name}") for name in _CONTROL}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from ``state``."""
        vars(self).update({f"_{name}": state[name] for name in _CONTROL})


class _OwnerRule:
    """The owners' rule beside a user's own: aim for the senders' density, never below theirs."""

    def __init__(self, rule: ThresholdRule) -> None:
        for name in ("initial_threshold", "density_band", "initial_density"):
            setattr(self, name, getattr(rule, name, None))
        self.follow(0.0, 1.0)

    def follow(self, threshold: float, density: float) -> None:
        self._threshold, self._density = threshold, density

    def next_threshold(self, threshold: float, density: float) -> float:
        factor = 1 / HALF_IN_20_STEPS if density > self._density else HALF_IN_20_STEPS
        return self._threshold and max(threshold * factor, self._threshold)


def _multiply_odds(density: float, factor: float) -> float:
    """About ``density * factor`` while that is small, and full only if ``density`` is."""
    return density if factor == 1 else density * factor / (1 + density * (factor - 1))


def _attributes(rule: ThresholdRule) -> dict[str, Any]:
    own: Any = object.__getstate__(rule) or {}
    return own if isinstance(own, dict) else {**(own[0] or {}), **own[1]}  # the second has slots


def _is_plain(value: object) -> bool:
    """Whether ``torch.load(weights_only=True)`` opens it."""
    if type(value) is dict:
        return _is_plain([*value.items()])
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor)


def calibrate(
    groups: Sequence[tuple[BucketGroup, Criterion]],
    density: float,
    step: int,
    peers: Peers,
) -> float:
    """The geometric mean of the replicas' own thresholds, or infinity if all have only zeros.

    The ranks of a replica pool their samples.
    """
    entries = int(peers.replica.table([sum(group.layout.length for group, _ in groups)]).sum())
    scores = torch.cat(sample_scores(groups, density, step, peers, entries))
    scores = peers.replica.concatenate(scores)[0]
    own = threshold_for_density(scores, density).repeat(peers.size)
    return typical_threshold(peers.swap_rows(own).cpu().numpy().tolist())


def typical_threshold(thresholds: Iterable[float]) -> float:
    """The geometric mean of those that are finite and above zero, or infinity if none is."""
    logarithms = [math.log(each) for each in thresholds if 0 < each < math.inf]
    return math.exp(math.fsum(logarithms) / len(logarithms)) if logarithms else math.inf


def sample_scores(
    groups: Sequence[tuple[BucketGroup, Criterion]],
    density: float,
    step: int,
    peers: Peers,
    entries: int | None = None,
) -> list[Tensor]:
    """From each group, an even sample of the thresholds that its entries would just reach.

    Samples that are to be pooled must be equally dense, so give the ``entries`` of the whole pool.
    """
    entries = entries or sum(group.layout.length for group, _ in groups)
    if groups[0][1].as_owner:
        entries //= peers.size
    stride = int(max(entries * density / _SAMPLED_HITS, entries / _LARGEST_SAMPLE)) | 1
    return [_scores(*each, stride, step).to(peers.device) for each in groups]


def calibration_bytes(entries: int, density: float) -> int:
    """The most that ``calibrate`` allocates for its sample, which an odd stride can double."""
    sample = min(entries, 2 * _SAMPLED_HITS / density, 2 * _LARGEST_SAMPLE)
    return int(24 * sample)


def threshold_for_density(scores: Tensor, density: float) -> Tensor:
    """The highest threshold that this fraction of the scores reach, or all above zero; else 0.

    Scores are counted by the upper 16 bits of their float32 form, which sort as they do.
    """
    histogram = torch.bincount(scores.view(torch.int32) >> 16, minlength=1 << 15)
    reaching = histogram[1:].flip(0).cumsum(0).flip(0)
    wanted = reaching[0].clamp(max=math.ceil(density * len(scores))).clamp(min=1)
    return ((reaching >= wanted).sum().int() << 16).view(torch.float32)


def _scores(group: BucketGroup, criterion: Criterion, stride: int, step: int) -> Tensor:
    """The buckets do not affect which entries are sampled."""
    layout, selected = group.layout, group.layout.selected_tiles(criterion.as_owner)
    tiles, first = (
        layout.host_tiles[selected],
        (step - layout.tile_numbers[selected] * TILE) % stride,
    )
    tile, index = enumerate_runs((tiles[:, LENGTH] - first + stride - 1) // stride)
    offsets = (tiles[:, OFFSET] + first)[tile] + index * stride
    sample = to_device(offsets, layout.device)

    gradient = group.residual.new_zeros(len(offsets))
    starts = np.cumsum([0, *map(len, layout.segments)])
    cuts = pairwise(() if criterion.as_owner else offsets.searchsorted(starts).tolist())
    for segment, start, (a, b) in zip(layout.segments, starts.tolist(), cuts, strict=False):
        gradient[a:b] = segment[sample[a:b] - start]
    gradient *= criterion.factors[INTO_RESIDUAL].to(gradient.dtype)
    scores = (group.residual[sample] + gradient).float()
    if group.second_moment is not None:
        scores /= exact_root(next_second_moment(group.second_moment[sample], gradient))
    if criterion.used is not None:
        scores = scores[criterion.used[to_device(tiles[tile, PARAMETER], layout.device)] > 0]
    return scores.nan_to_num_(0, 0, 0).abs_()
