"""The checked arguments of both kinds of compression, and the ranks' comparison of them."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, Self, get_args

from lightning_efficient._shared.arguments import (
    check_choice,
    check_flag,
    check_integer,
    check_number,
)
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.levels import Level
from lightning_efficient.compression.rules import FixedThreshold, ThresholdRule, default_rule
from lightning_efficient.compression.wire.codec import Encoding

Momentum = Literal["auto", "keep"]

SYNC_EVERY = 8
_OVERLAP_STEPS = 2  # enough for 10 Mbit/s; each further step costs validation loss


@dataclass
class CompressionSettings:
    """Arguments that must be equal on all ranks. The callbacks describe each."""

    threshold: ThresholdRule | None
    encoding: Encoding
    momentum: Momentum
    kernels: KernelName
    measure_link: bool

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the settings by name from a public function's ``locals()``, and refuse bad ones."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        self.threshold = _as_rule(self.threshold)
        check_choice("encoding", self.encoding, get_args(Encoding))
        if self.encoding == "sign" and getattr(self.threshold, "initial_threshold", None) == 0:
            raise ValueError(
                "`encoding='sign'` sends plus or minus the threshold, so a `threshold` of 0 would "
                "send nothing. Use a threshold above 0, or `encoding='float32'`."
            )
        check_choice("momentum", self.momentum, get_args(Momentum))
        check_choice("kernels", self.kernels, get_args(KernelName))
        check_flag("measure_link", self.measure_link)

    def describe(self) -> dict[str, str]:
        """Each setting as text that is equal on ranks that agree. The common ones come last."""
        rule, common = self.threshold, CompressionSettings.__annotations__
        names = sorted(vars(self), key=lambda name: name in common and name != "threshold")
        described = {name: repr(getattr(self, name)) for name in names}
        if type(rule).__repr__ is object.__repr__:  # which would print an address
            attributes = getattr(rule, "__dict__", {}).items()
            numbers = {name: value for name, value in attributes if isinstance(value, Real)}
            described["threshold"] = f"{type(rule).__qualname__}({numbers})"
        return described


@dataclass
class GradientSettings(CompressionSettings):
    """Those of ``GradientCompression`` and ``CompressionState``."""

    threshold: ThresholdRule
    level: Level | Literal["auto"] | None
    relative: bool | None
    warmup_steps: int
    residual_clip: float | None
    max_norm: float | None

    def __post_init__(self) -> None:
        self._check_level()
        self.threshold = default_rule() if self.threshold is None else self.threshold
        self.encoding = "exponent" if self.encoding is None else self.encoding
        super().__post_init__()
        is_given = getattr(self.threshold, "initial_threshold", None) is not None
        if self.relative is not None:
            check_flag("relative", self.relative)
        elif is_given or self.encoding == "sign":
            self.relative = False
        self.warmup_steps = check_integer("warmup_steps", self.warmup_steps, 0)
        if (clip := self.residual_clip) is not None:
            allowed = "of at least 1 threshold, or None"
            self.residual_clip = check_number("residual_clip", clip, allowed, lambda x: x >= 1)
        self.max_norm = _positive_or_none("max_norm", self.max_norm)

    @property
    def holds_back(self) -> bool:
        """Whether more than rounding errors may wait in the residual."""
        is_zero = isinstance(self.threshold, FixedThreshold) and self.threshold.threshold == 0
        return not (is_zero or self.level == "dense")

    @property
    def is_lossless(self) -> bool:
        """Whether all is sent as it is, so that the residual stays empty."""
        sends_floats = self.level == "sparse" and not self.holds_back and self.encoding == "float32"
        return sends_floats or self.level == "dense"

    def _check_level(self) -> None:
        """A setting that only sparse messages have asks for those."""
        of_sparse = "threshold", "encoding", "relative", "residual_clip"
        given = next((name for name in of_sparse if getattr(self, name) is not None), None)
        if self.level is None:
            self.level = None if given is None else "sparse"
            return
        check_choice("level", self.level, (*get_args(Level), "auto"))
        if given is not None and self.level in ("quantized", "dense"):
            raise ValueError(
                f"`{given}` is a setting of `level='sparse'`, and `level={self.level!r}` sends "
                "every entry. Remove one of them."
            )
        if self.level == "auto" and self.measure_link is False:
            raise ValueError(
                "`level='auto'` chooses by the link's speed, which `measure_link=False` keeps it "
                "from measuring. Remove one of them."
            )


@dataclass
class UpdateSettings(CompressionSettings):
    """Those of ``UpdateCompression`` and ``compress_updates``. None follows ranks and optimizer."""

    sync_every: int
    outer_lr: float | None
    outer_momentum: float
    overlap: int  # in steps

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sync_every = check_integer("sync_every", self.sync_every, 1)
        self.outer_lr = _positive_or_none("outer_lr", self.outer_lr)
        self.outer_momentum = check_number(
            "outer_momentum", self.outer_momentum, "in [0, 1)", lambda x: 0 <= x < 1
        )
        if isinstance(self.overlap, bool):
            self.overlap = min(_OVERLAP_STEPS, self.sync_every) if self.overlap else 0
        self.overlap = check_integer("overlap", self.overlap, 0)
        if self.overlap > self.sync_every:
            raise ValueError(
                f"`overlap={self.overlap}` would let an exchange travel past the next one. Use at "
                f"most `sync_every` ({self.sync_every}) steps, or True."
            )


def agree(
    described: Mapping[str, str], outline: object, kernels: KernelChoice, peers: Peers
) -> None:
    """Raise on all ranks unless their settings and parameters agree. Kernels may differ."""
    checksum = f"{zlib.crc32(repr(outline).encode()):08x}"
    ours = {**described, "kernels": "", "the checksum of sizes and optimizers": checksum}
    everyone, faults = zip(*peers.handshake([ours, kernels.fault]), strict=True)
    for rank, theirs in enumerate(everyone):
        for name, first in everyone[0].items():
            if theirs.get(name) != first:
                raise ValueError(
                    f"Ranks are configured differently: `{name}` is {first} on rank 0 and "
                    f"{theirs.get(name)} on rank {rank}. Give every rank the same settings, "
                    "model and optimizers."
                )
    kernels.fall_back_together(faults, peers.rank)


def _positive_or_none(name: str, value: object) -> float | None:
    return None if value is None else check_number(name, value, "above 0, or None", lambda x: x > 0)


def _as_rule(threshold: ThresholdRule | float | None) -> ThresholdRule | None:
    if threshold is None:
        return None
    if isinstance(threshold, ThresholdRule) and not isinstance(threshold, type):
        return threshold
    if isinstance(threshold, Real) and not isinstance(threshold, bool):
        return FixedThreshold(float(threshold))
    raise TypeError(
        "`threshold` must be a number, None, or a rule such as `TargetDensityThreshold(0.01)` (an "
        f"instance with a `next_threshold` method), got {threshold!r}."
    )
