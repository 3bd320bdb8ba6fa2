"""A plan: what each block recomputes, and the memory that this comes to."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_efficient.activations.planner.operators import MIB, kind_of
from lightning_efficient.activations.wrap import KEEP, CheckpointedForward, Choice


@dataclass(frozen=True)
class Plan:
    """What each block does, and what that comes to. Sizes are in bytes, and None if unmeasured.

    A peak counts what does not last from step to step: activations, gradients and temporaries.
    """

    choices: Mapping[str, Choice]
    budget: int | None = None
    predicted_peak: int | None = None
    measured_peak: int | None = None
    unwrapped_peak: int | None = None
    """The predicted peak without checkpointing."""
    recomputed_flops: int | None = None
    micro_batch_size: int | None = None
    """The most samples in a part, if the batch is split."""
    parts: int = 1
    """How many that makes of the batch that it was made for."""
    chunks_logits: bool = False
    """Whether the head and the loss run in chunks, so that the logits are never whole."""
    first_input: tuple[str, int] | None = None
    """The block that runs first, and how many entries of input the plan allows it."""
    is_estimated: bool = False
    """Whether it is scaled from a rehearsal of another batch, which ``measured_peak`` is of."""
    device_memory: int | None = None
    """The total from which an automatic budget is worked out."""
    outside_step: Mapping[str, int] = field(default_factory=dict)
    """What is taken from that total, by name."""
    inside_step: Mapping[str, int] = field(default_factory=dict)
    """What the peaks allow for beside activations, by name."""
    without_gradients: frozenset[str] = frozenset()
    """The blocks that have only run under ``no_grad``, and so have nothing to recompute."""

    @property
    def checkpointed_modules(self) -> list[str]:
        """The names of the blocks that recompute anything."""
        chosen = (name for name, choice in self.choices.items() if choice is not KEEP)
        return [name for name in chosen if name not in self.without_gradients]

    @property
    def has_room(self) -> bool:
        """Whether the batch runs whole, and would need half the budget at most as it is."""
        return self.parts == 1 and 0 < 2 * (self.unwrapped_peak or 0) <= (self.budget or 0)

    def apply(self, forwards: Mapping[str, CheckpointedForward]) -> None:
        """Make the blocks follow this plan."""
        for name, choice in self.choices.items():
            if forwards[name].choice != choice:
                forwards[name].choose(choice)

    def __str__(self) -> str:
        rows = [("Block", "Choice")]
        rows += [
            (
                name,
                "runs without gradients" if name in self.without_gradients else _describe(choice),
            )
            for name, choice in self.choices.items()
        ]
        if self.chunks_logits:
            rows += [("", ""), ("Logits", "in chunks, never whole")]
        if self.micro_batch_size is not None:
            rows += [("", ""), ("Samples in a part", str(self.micro_batch_size))]
        if self.device_memory is not None:
            rows += [("", ""), ("Device memory", f"{format_bytes(self.device_memory):>10}")]
            rows += _listed("- ", self.outside_step)
        sizes = [
            ("Peak without checkpointing", self.unwrapped_peak),
            ("Budget", self.budget),
            ("Predicted peak", self.predicted_peak),
            ("Measured peak", None if self.is_estimated else self.measured_peak),
        ]
        if self.unwrapped_peak:
            rows.append(("", ""))
            rows += [
                (label, f"{format_bytes(size):>10}  {_share(size / self.unwrapped_peak)}")
                for label, size in sizes
                if size is not None
            ]
            rows += _listed("  including ", self.inside_step)
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {text}".rstrip() for label, text in rows)


def _describe(choice: Choice) -> str:
    if choice is None:
        return "keep everything"
    if not choice:
        return "recompute everything"
    kinds = Counter(kind_of(name) for name, _ in sorted(choice))
    counted = [f"{count} {kind}{'s' * (count > 1)}" for kind, count in kinds.items()]
    return f"recompute all but {' and '.join(counted)}"


def _share(share: float) -> str:
    return f"{share:4.0%}" if share < 10 else ""


def _listed(prefix: str, sizes: Mapping[str, int]) -> list[tuple[str, str]]:
    return [(prefix + name, f"{format_bytes(size):>10}") for name, size in sizes.items() if size]


def format_bytes(size: int) -> str:
    """Write a size in the largest unit that suits it."""
    for unit, scale in (("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
