"""What a training loop holds around one forward and backward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from torch.optim import Optimizer

from lightning_efficient._shared.context import Footprint
from lightning_efficient.activations.planner.trace import NEVER, Span, Trace

Cleared: TypeAlias = Literal["before forward", "before backward", "never"]
"""When earlier gradients are freed: as in most loops, as in Lightning's, or as inside a window."""

GRADIENTS = "the parameters' gradients"
GATHERED = "gathered weights and FSDP2's buffers"
_OUTPUTS = "what `training_step` returns beside its loss"


class Loop(NamedTuple):
    """What the caller knows of the loop that will follow the plan.

    Attributes:
        cleared: None, for a loop that cannot be seen, is planned for as if it accumulated.
        steps: The optimizer's steps since the blocks were wrapped.
        has_started: Whether there is progress to lose, as in a resumed run.
        local_ranks: The processes that share this host's memory.
        keeps_whole_gradients: Whether FSDP2 reduces once a window, and no piece declares that.
    """

    cleared: Cleared | None = None
    optimizers: Sequence[Optimizer] = ()
    steps: int = 0
    has_started: bool = False
    local_ranks: int | None = None
    keeps_whole_gradients: bool = False


@dataclass(frozen=True)
class Surroundings:
    """The gradients in ``.grad``, the outputs of a batch's parts, and the pieces' temporaries."""

    cleared: Cleared = "before forward"
    footprints: Mapping[str, Footprint] = field(default_factory=dict)
    parts: int = 1

    def spans(self, trace: Trace) -> list[tuple[str, Span]]:
        """That memory on the step's timeline, each span with what it is."""
        backward, step = trace.backward_start, trace.ticks
        earlier_end = {"before forward": 0, "before backward": backward, "never": NEVER}
        spans = []
        for size, tick in trace.gradients.values():
            spans.append((GRADIENTS, (size, 0, min(tick, earlier_end[self.cleared]))))
            spans.append((GRADIENTS, (size, tick, NEVER)))
        if outputs := sum(allocation.size for allocation in trace.outputs):
            joined = self.parts * outputs if self.parts > 1 else 0
            spans.append((_OUTPUTS, ((self.parts - 1) * outputs, 0, NEVER)))
            spans.append((_OUTPUTS, (outputs + joined, step, NEVER)))
        for name, footprint in self.footprints.items():
            what = f"temporaries ({name})"
            spans.append((what, (footprint.at_start, 0, NEVER)))
            spans.append((what, (footprint.in_forward, 0, backward)))
            spans.append((what, (footprint.in_backward, backward, step)))
        if self.footprints:  # they take turns in the step
            name, largest = max(self.footprints.items(), key=lambda item: item[1].in_step)
            spans.append((f"temporaries ({name})", (largest.in_step, step, NEVER)))
        return spans

    def temporaries(self) -> dict[str, int]:
        """The most that each piece adds at any time."""
        return {
            f"temporaries ({name})": each.at_start
            + max(each.in_forward, each.in_backward, each.in_step)
            for name, each in self.footprints.items()
        }
