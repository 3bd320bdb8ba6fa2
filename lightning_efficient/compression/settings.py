"""The checked arguments that the callback and the hook's state have in common."""

import zlib
from collections.abc import Mapping
from numbers import Real
from typing import Literal, NamedTuple, get_args

from lightning_efficient._shared.arguments import (
    check_choice,
    check_flag,
    check_integer,
    check_number,
)
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.rules import FixedThreshold, ThresholdRule, default_rule
from lightning_efficient.compression.wire.codec import Encoding

Momentum = Literal["auto", "keep"]


class Settings(NamedTuple):
    """The arguments of ``CompressionState`` that must be equal on all ranks."""

    threshold: ThresholdRule
    relative: bool | None
    encoding: Encoding
    warmup_steps: int
    residual_clip: float | None
    momentum: Momentum
    kernels: KernelName
    max_norm: float | None
    measure_link: bool = True  # older pickles lack it

    @property
    def holds_back(self) -> bool:
        """Whether more than rounding errors may wait in the residual."""
        return not (isinstance(self.threshold, FixedThreshold) and self.threshold.threshold == 0)

    @property
    def is_lossless(self) -> bool:
        """Whether all is sent as it is, so that the residual stays empty."""
        return not self.holds_back and self.encoding == "float32"

    def describe(self) -> dict[str, str]:
        """Each setting as text that is equal on ranks that agree."""
        return describe(self._asdict())


def describe(settings: Mapping[str, object]) -> dict[str, str]:
    """Each of ``settings`` as text that is equal on ranks that agree."""
    rule = settings["threshold"]
    described = {name: repr(value) for name, value in settings.items()}
    if type(rule).__repr__ is object.__repr__:  # which would print an address
        fields = getattr(rule, "__dict__", {})
        numbers = {name: value for name, value in fields.items() if isinstance(value, Real)}
        described["threshold"] = f"{type(rule).__qualname__}({numbers})"
    return described


def check_settings(
    threshold: ThresholdRule | float | None,
    relative: bool | None,
    encoding: Encoding,
    warmup_steps: int,
    residual_clip: float | None,
    momentum: Momentum = "auto",
    kernels: KernelName = "auto",
    max_norm: float | None = None,
    measure_link: bool = True,
) -> Settings:
    """Refuse bad arguments, and fill in those that follow from others."""
    rule = _as_rule(threshold)
    initial_threshold = getattr(rule, "initial_threshold", None)
    check_choice("encoding", encoding, get_args(Encoding))
    if encoding == "sign" and initial_threshold == 0:
        raise ValueError(
            "`encoding='sign'` sends plus or minus the threshold, so a `threshold` of 0 would send "
            "nothing. Use a threshold above 0, or `encoding='float32'`."
        )
    if relative is not None:
        check_flag("relative", relative)
    elif initial_threshold is not None or encoding == "sign":
        relative = False
    if residual_clip is not None:
        residual_clip = check_number(
            "residual_clip", residual_clip, "of at least 1 threshold, or None", lambda x: x >= 1
        )
    if max_norm is not None:
        max_norm = check_number("max_norm", max_norm, "above 0, or None", lambda x: x > 0)
    return Settings(
        rule,
        relative,
        encoding,
        check_integer("warmup_steps", warmup_steps, 0),
        residual_clip,
        check_choice("momentum", momentum, get_args(Momentum)),
        check_choice("kernels", kernels, get_args(KernelName)),
        max_norm,
        check_flag("measure_link", measure_link),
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


def _as_rule(threshold: ThresholdRule | float | None) -> ThresholdRule:
    if threshold is None:
        return default_rule()
    if isinstance(threshold, ThresholdRule) and not isinstance(threshold, type):
        return threshold
    if isinstance(threshold, Real) and not isinstance(threshold, bool):
        return FixedThreshold(float(threshold))
    raise TypeError(
        "`threshold` must be a number, None, or a rule such as `TargetDensityThreshold(0.01)` (an "
        f"instance with a `next_threshold` method), got {threshold!r}."
    )
