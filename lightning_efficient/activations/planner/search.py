"""Picking one option for each block: a knapsack with one limit for each phase of the step.

``base[phase]`` is the peak when every block takes its first option, and
``changes[block][option, phase]`` is what another option adds to it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_efficient.activations.planner.predict import Option, Predictor

_PARTIAL_PLANS = 192
_PREDICTIONS = 8


class Search:
    """Searches a predictor's options. It runs nothing."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._base, self._changes = predictor.phase_peaks()

    def cheapest(self, limit: int) -> dict[str, Option] | None:
        """The options of least time whose predicted peak is within the limit, if any."""
        costs = [[o.seconds for o in options] for options in self._predictor.options.values()]
        free = self._options([-1] * len(costs))
        if self._predictor.peak(free.values()) <= limit:
            return free
        if not costs:
            return None
        # The search miscounts tensors that several blocks hold, so its answer is checked.
        target = limit
        for _ in range(_PREDICTIONS):
            if (picks := _cheapest(self._base, self._changes, costs, target)) is None:
                break
            chosen = self._options(picks)
            if (excess := self._predictor.peak(chosen.values()) - limit) <= 0:
                return chosen
            searched = self._base + sum(c[i] for c, i in zip(self._changes, picks, strict=True))
            target = int(searched.max()) - excess
        return None

    def leanest(self) -> dict[str, Option]:
        """The options with the lowest predicted peak."""
        blocks = len(self._changes)
        candidates = [_leanest(self._base, self._changes), [0] * blocks, [-1] * blocks]
        return min(map(self._options, candidates), key=lambda c: self._predictor.peak(c.values()))

    def _options(self, picks: list[int]) -> dict[str, Option]:
        blocks = self._predictor.options.items()
        return {name: options[pick] for (name, options), pick in zip(blocks, picks, strict=True)}


def _cheapest(
    base: Tensor, changes: Sequence[Tensor], costs: Sequence[Sequence[float]], limit: int
) -> list[int] | None:
    """Return the options of least total cost that keep every phase within ``limit``, if any.

    Blocks come in the order of the forward pass. Later blocks feel earlier ones only through the
    bytes that those hold, so a partial plan that holds more and costs more than another is dropped.
    """
    least = torch.stack([change.amin(dim=0) for change in changes])
    least_to_come = least.flip(0).cumsum(0).flip(0) - least
    usage, held, cost = base[None], base.new_zeros(1), base.new_zeros(1, dtype=torch.float64)
    history = []
    for change, option_costs, to_come in zip(changes, costs, least_to_come, strict=True):
        fits = (usage[:, None] + (change + to_come)).amax(dim=2) <= limit
        plans, options = fits.nonzero(as_tuple=True)
        if not len(plans):
            return None
        held = held[plans] + change.amax(dim=1)[options]
        cost = cost[plans] + cost.new_tensor(option_costs)[options]
        best = _frontier(held, cost)
        plans, options, held, cost = plans[best], options[best], held[best], cost[best]
        usage = usage[plans] + change[options]
        history.append((plans, options))

    picks, plan = [], int(cost.argmin())
    for plans, options in reversed(history):
        picks.append(int(options[plan]))
        plan = int(plans[plan])
    return picks[::-1]


def _leanest(base: Tensor, changes: Sequence[Tensor]) -> list[int]:
    """Return options for a low peak. Recomputing is not always best: it holds on to the inputs."""
    picks, usage = [], base
    for change in changes:
        # Of options with the same peak, the last recomputes the least.
        picks.append(len(change) - 1 - int((usage + change).amax(dim=1).flip(0).argmin()))
        usage = usage + change[picks[-1]]
    return picks


def _frontier(held: Tensor, cost: Tensor) -> Tensor:
    """The indices of the plans that no other beats in both bytes and cost, thinned if many."""
    order = cost.argsort(stable=True)
    order = order[held[order].argsort(stable=True)]
    is_best = torch.ones_like(order, dtype=torch.bool)
    is_best[1:] = cost[order[1:]] < cost[order[:-1]].cummin(dim=0).values
    order = order[is_best]
    if len(order) <= _PARTIAL_PLANS:
        return order
    # Of each run of neighbours, keep the one with the least cost + price * bytes, where the price
    # is the average time that a byte saves between the two ends of the frontier.
    runs = torch.arange(len(order), device=order.device) * _PARTIAL_PLANS // len(order)
    runs[0], runs[-1] = -1, _PARTIAL_PLANS
    price = (cost[order[0]] - cost[order[-1]]) / (held[order[-1]] - held[order[0]])
    ranked = (cost[order] + price * held[order]).argsort(stable=True)
    ranked = ranked[runs[ranked].argsort(stable=True)]
    is_first = torch.ones_like(ranked, dtype=torch.bool)
    is_first[1:] = runs[ranked[1:]] != runs[ranked[:-1]]
    return order[ranked[is_first]]
