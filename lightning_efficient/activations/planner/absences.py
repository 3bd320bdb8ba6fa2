"""Blocks that a rehearsal happened to skip, as under stochastic depth. Another step may run all."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from torch import nn

from lightning_efficient._compat.fsdp import local
from lightning_efficient.activations.blocks import own_class
from lightning_efficient.activations.planner.trace import Absence, BlockCall, Gradient, Trace


def note_absences(trace: Trace, blocks: Mapping[str, nn.Module]) -> None:
    """Replace the calls of blocks that did less than their siblings with an ``Absence`` each.

    It makes no difference whether the model left a block out or the block returned early.
    """
    calls: defaultdict[str, list[BlockCall]] = defaultdict(list)
    for call in trace.calls:
        calls[call.name].append(call)
    products = {
        name: max((sum(op.flops > 0 for op in call.operations) for call in calls[name]), default=0)
        for name in blocks
    }
    families: defaultdict[tuple[str, type], list[str]] = defaultdict(list)
    for name, block in blocks.items():
        families[name.rpartition(".")[0], own_class(block)].append(name)

    for family in families.values():
        shapes = {name: _shapes(blocks[name]) for name in family}
        siblings = {}
        for name in family:
            alike = [other for other in family if shapes[other] == shapes[name]]
            if not any(products[other] for other in alike):
                alike = family
            fullest = max(alike[::-1], key=products.__getitem__)  # the first may need no gradient
            if products[name] < products[fullest] and not any(c.communicates for c in calls[name]):
                siblings[name] = fullest
        ran = [name for name in family if calls[name] and name not in siblings]
        for name, sibling in siblings.items():
            place = family.index(name)
            start, backward = _place(trace, [calls[n][0] for n in ran], _count(family[:place], ran))
            is_last = place + 1 == len(family) or family[place + 1] not in siblings
            trace.absences[name] = Absence(sibling, start, backward, is_last)
            for parameter in blocks[name].parameters():
                if parameter.requires_grad:
                    trace.gradients.setdefault(
                        id(parameter), Gradient(local(parameter).nbytes, backward)
                    )
    trace.calls = [call for call in trace.calls if call.name not in trace.absences]


def _shapes(block: nn.Module) -> list[Hashable]:
    return [(parameter.shape, parameter.requires_grad) for parameter in block.parameters()]


def _count(names: list[str], among: list[str]) -> int:
    return sum(name in among for name in names)


def _place(trace: Trace, calls: list[BlockCall], earlier: int) -> tuple[int, int]:
    """The ticks of the two passes of a block that follows this many of the calls."""
    if earlier:
        before = calls[earlier - 1]
        start = before.operations[-1].tick + 1 if before.operations else before.start
        if before.replays:
            return start, before.replays[0].tick - 1
    else:
        start = calls[0].start
    ends = [call.released for call in calls[earlier:] if call.replays]
    return start, min(max(ends, default=trace.backward_start), trace.ticks - 1)
