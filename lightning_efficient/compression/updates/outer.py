"""The outer loop around one optimizer: counting its steps, and applying each exchange."""

import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._compat.fsdp import local
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.optimizers import traits_by_index
from lightning_efficient.compression.handle import Traffic
from lightning_efficient.compression.parameters import own_values
from lightning_efficient.compression.rules import TargetDensityThreshold
from lightning_efficient.compression.thresholds import Thresholds
from lightning_efficient.compression.updates import agreement
from lightning_efficient.compression.updates.copies import WeightCopies
from lightning_efficient.compression.updates.exchange import UpdateExchange, add_entries
from lightning_efficient.compression.updates.rounds import Coordinator, Header
from lightning_efficient.compression.updates.tuning import (
    Tuning,
    default_update_rule,
    relative_rates,
)
from lightning_efficient.compression.updates.weights import SharedWeights

_LARGEST_ARRAY = 1 << 26  # entries, which bounds the kernels' temporaries


class OuterLoop:
    """Owns the shared weights of one optimizer's parameters.

    They change only around that optimizer's steps, when no graph can hold them. Apart from outer
    momentum, weight decay and writes, ``shared - outer_lr x mean residual`` always equals the first
    weights plus ``outer_lr`` times the mean of all that the ranks' optimizers have done.

    Args:
        unclaimed: The names of the parameters that no loop has yet. All loops share it.

    Attributes:
        steps: Of the optimizer, skipped ones included.
        exchanges: How many there have been, which unlike ``steps`` is the same on all ranks.
        dense_bytes: What dense DDP would have sent for them from this rank.
        last_step: The latest exchange, with its bytes spread over its steps.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        index: int,
        unclaimed: dict[Tensor, str],
        *optimizers: Optimizer,
    ) -> None:
        """``optimizers`` are the one that steps, and any that wraps it."""
        self._coordinator, self._index, self._unclaimed = coordinator, index, unclaimed
        settings, ranks = coordinator.settings, coordinator.peers.size
        rule = settings.threshold or default_update_rule(ranks)
        self._rule = copy.deepcopy(rule) if index else rule
        self.thresholds = Thresholds(self._rule, ranks if settings.encoding == "sign" else 1)
        self.optimizer, self._copies = optimizers[0], WeightCopies(optimizers)
        self._traits = traits_by_index(self.optimizer)
        self._tuning = Tuning(settings, self._rule, self.optimizer, ranks)
        self.outer_lr = self._tuning.outer_lr
        self.arrays: list[SharedWeights] = []
        self._parameters: dict[str, Tensor] = {}  # those of the arrays
        self._claimed: list[dict[str, Tensor]] = []  # for each array, with any empty shards
        self._velocities: dict[SharedWeights, Tensor] = {}
        self._exchange: UpdateExchange | None = None
        self.steps = self.dense_bytes = self.exchanges = self._unsent_steps = 0
        self._dense_bytes_a_step, self._knows_state = 0, False
        self.last_step: Traffic | None = None
        self._claim_parameters()

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        held: list[Any] = [*self.arrays, *self._velocities.values(), *self._copies.leads.values()]
        return sum(each.nbytes for each in held)

    @property
    def may_show_own(self) -> bool:
        """Whether the rank's own weights are hidden, and no constraint bars a pass on them."""
        is_free = not any(array.writes.constrained for array in self.arrays)
        return is_free and any(array.shows_shared for array in self.arrays)

    def shares_with(self, optimizer: Optimizer) -> bool:
        """Whether another optimizer steps any of its weights too."""
        return not set(self._parameters.values()).isdisjoint(optimized_parameters(optimizer))

    def follow(self, *optimizers: Optimizer) -> None:
        """Go on with optimizers that have replaced the earlier ones."""
        earlier, self._copies = self._copies, WeightCopies(optimizers)
        self._copies.keys, self._copies.leads = earlier.keys, earlier.leads
        self.optimizer, self._knows_state = optimizers[0], False
        self._traits = traits_by_index(self.optimizer)
        for array in self.arrays:
            array.copies = self._copies

    def adopt(self) -> None:
        """Take the parameters as they are for the first shared weights."""
        for array in () if self._copies.is_schedule_free else self.arrays:  # `train()` may come
            array.adopt()

    def begin_update(self, *, is_own: bool) -> None:
        """Return to the rank's own weights, and take on parameters that have been thawed."""
        if is_own:
            self._claim_parameters()
        for array in self.arrays:
            array.begin_update()
        self._copies.restore_leads(self._parameters)

    def overrides(self, index: int, group: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that replace those of a parameter group in the coming update."""
        return self._tuning.overrides(self._traits(index), group, self.exchanges)

    def end_update(self) -> None:
        """What changes the weights from now on is no update."""
        for array in self.arrays:
            array.end_update()

    def note_decay(self, stepped: "OuterLoop", groups: list[dict[str, Any]]) -> None:
        """Hear that a loop's optimizer has taken a step, with copies of its groups from before."""
        copies, afterwards = self._copies, stepped.optimizer.param_groups
        was_skipped = getattr(stepped.optimizer, "found_inf", None)  # by which a fused step skips
        factors: dict[Tensor, tuple[float, float]] = {}
        for index, (before, after) in enumerate(zip(groups, afterwards, strict=False)):
            decay = stepped._tuning.decay(stepped._traits(index), before).retained(before)
            past = 1.0
            if stepped is self and copies.is_schedule_free:
                past = copies.average_retained(before, after, self.steps + 1)
            if (decay, past) != (1, 1):
                factors |= {p: (1 if p.grad is None else decay, past) for p in before["params"]}
        for array in self.arrays if factors else ():
            pairs = [factors.get(each, (1, 1)) for each in array.parameters.values()]
            array.note_decay([*(decay for decay, _ in pairs), pairs[0][1]], was_skipped)

    def after_step(self) -> None:
        """Count a step, taken or skipped, and do the part of an exchange that is due."""
        settings = self._coordinator.settings
        self.steps, self._unsent_steps = self.steps + 1, self._unsent_steps + 1
        self.dense_bytes += self._dense_bytes_a_step
        if not self._knows_state and self.exchanges < 2:  # before a copy can drift far
            self._knows_state = self._copies.recognise(self._parameters)
        if self._exchange is not None and self._unsent_steps >= settings.overlap:
            self._land()
        elif self._exchange is not None and 2 * self._unsent_steps >= settings.overlap:
            self._exchange.relay()
        if self._unsent_steps >= settings.sync_every:
            self._begin(is_pausing=False)
            if not settings.overlap:
                self._land()

    def pause(self) -> None:
        """Exchange what is due so far, and make the parameters the shared weights.

        A rank that has more steps to take finds this one waiting at each of its exchanges.
        """
        with self._copies.in_training_mode():
            self._land()
            while True:
                headers = self._begin(is_pausing=True)
                self._land()
                if all(header.is_pausing for header in headers):
                    break
            self.show_shared(together=True)

    def show_shared(self, *, together: bool = False) -> None:
        """Make the parameters the shared weights. Unless ``together``, this sends nothing."""
        self._exchange, copies = None, self._copies
        arrays = [array for array in self.arrays if not array.shows_shared]
        with copies.in_training_mode():
            for array in arrays:
                array.measure()
            written = self._written_on_any_rank(arrays) if together and arrays else {}
            with copies.moving_with(p for array in arrays for p in array.parameters.values()):
                for array in arrays:
                    array.write_shared()
                if together:  # the first rank's, since a mean would not keep a unit norm
                    agreement.equalize(written, self._coordinator.peers.holders, average=False)
            for array in arrays:
                array.rebase(self.outer_lr)

    def own_tensors(self) -> list[Tensor]:
        """All of its state that differs between ranks, after ``pause``."""
        leads = self._copies.leads
        return [array.residual for array in self.arrays] + [leads[k] for k in sorted(leads)]

    def state_dict(self, share: float) -> dict[str, Any]:
        """Its state, with this ``share`` of the residual standing for the ranks' mean."""
        residuals = (each for array in self.arrays for each in array.waiting(self.outer_lr))
        velocities = (array.by_name(flat) for array, flat in self._velocities.items())
        return {
            "steps": self.steps,
            "exchanges": self.exchanges,
            "outer_lr": self.outer_lr,
            "arrays": list(map(list, self._claimed)),
            "thresholds": self.thresholds.state_dict(),
            "residual": {name: each.mul_(share) for name, each in residuals},
            "velocity": {
                name: each.to("cpu", copy=True)
                for part in velocities
                for name, each in part.items()
            },
            "followers": list(self._copies.keys),
            "lead": {name: each.cpu() * share for name, each in self._copies.leads.items()},
            "constrained": [
                name
                for array, index, name in _members(self.arrays)
                if index in array.writes.constrained
            ],
        }

    def release(self) -> None:
        """Give up all parameters, as they stand for all ranks, so that a saved state can load."""
        self.show_shared()
        self._unclaimed.update({p: name for each in self._claimed for name, p in each.items()})
        self.arrays, self._claimed, self._parameters, self._velocities = [], [], {}, {}

    def load_state_dict(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        """Continue from a checked state, after ``release``."""
        self.steps, self.exchanges, self._unsent_steps = state["steps"], state["exchanges"], 0
        self.thresholds.load_state_dict(state["thresholds"])
        self._copies.keys = list(state["followers"])
        self._copies.leads = {
            name: lead.to(local(parameters[name]), copy=True)
            for name, lead in state["lead"].items()
            if lead.numel()
        }
        # What waits must still move the shared weights as far, under another outer rate.
        factor = state["outer_lr"] / self.outer_lr
        for names in state["arrays"]:
            self._claim({name: parameters[name] for name in names})
        for array, index, name in _members(self.arrays):
            if name in state.get("constrained", ()):  # which version 1 lacks
                array.writes.constrained.add(index)
        for array in self.arrays:
            flats = {"residual": array.residual, "velocity": self._velocities.get(array)}
            for kind, flat in flats.items():
                for name, view in {} if flat is None else array.by_name(flat).items():
                    if name in state[kind]:
                        view.copy_(state[kind][name]).mul_(factor)

    def _written_on_any_rank(self, arrays: list[SharedWeights]) -> dict[str, Tensor]:
        flags, members = [], list(_members(arrays))
        for array, index, name in members:
            # A rank that has never stepped a parameter has no copy from which to make its average.
            lacks_copy = bool(array.averages) and not self._copies.of(array.parameters[name])
            flags += [index in array.writes, index in array.writes.constrained, lacks_copy]
        written, rows = {}, self._coordinator.peers.holders.any(flags).view(-1, 3).tolist()
        for (array, index, name), row in zip(members, rows, strict=True):
            is_written, is_constrained, lacks_copy = row
            if is_written:
                array.writes.mark(index, is_constrained=is_constrained)
                written[name] = own_values(array.parameters[name])
                if array.averages:
                    written[f"{name} average"] = array.averages[index]
            if lacks_copy:
                array.drop_average(index)
        return written

    def _claim_parameters(self) -> None:
        for group in self.optimizer.param_groups if self._unclaimed else ():
            kinds: dict[tuple[object, ...], dict[str, Tensor]] = {}
            entries = 0
            for each in group["params"]:
                if each.requires_grad and each in self._unclaimed and each.numel():
                    key = each.device, own_values(each).dtype, entries // _LARGEST_ARRAY
                    kinds.setdefault(key, {})[self._unclaimed[each]] = each
                    entries += each.numel()
            for alike in kinds.values():
                self._claim(alike)

    def _claim(self, parameters: dict[str, Tensor]) -> None:
        """Put them in one array."""
        self._claimed.append(parameters)
        for parameter in parameters.values():
            self._unclaimed.pop(parameter, None)
        if not (held := {name: each for name, each in parameters.items() if local(each).numel()}):
            return
        peers = self._coordinator.peers
        array = SharedWeights(held, self._copies, peers)
        self.arrays.append(array)
        if self._coordinator.settings.outer_momentum:
            self._velocities[array] = torch.zeros_like(array.residual)
        self._parameters |= held
        shards = map(local, self._parameters.values())
        self._dense_bytes_a_step = sum(map(peers.holders.dense_bytes, shards))
        self._dense_bytes_a_step += 0 if self._index else self._coordinator.buffer_bytes

    def _begin(self, *, is_pausing: bool) -> list[Header]:
        if self._unsent_steps:
            self._copies.recognise(self._parameters)
        outline = self._index, [(len(each.parameters), each.nbytes) for each in self.arrays]
        place = 2 * zlib.crc32(repr(outline).encode())
        decay = zlib.crc32(b"".join(each.retained.tobytes() for each in self.arrays))
        header = Header(place, self._unsent_steps, is_pausing, decay=decay)
        # Exchanges are too far apart for a rule to follow a learning rate that warms up or decays.
        rule = self._rule
        calibrates = type(rule) is TargetDensityThreshold and rule.initial_threshold is None
        firsts = [next(iter(array.parameters.values())) for array in self.arrays]
        exchange = UpdateExchange(
            self._coordinator,
            self.arrays,
            relative_rates(self.optimizer, firsts),
            self.thresholds,
            header,
            self.exchanges,
            calibrates=calibrates,
        )
        if exchange.steps:
            exchange.agree_on_decay()
            exchange.start()
            self._exchange, self.exchanges, self._unsent_steps = exchange, self.exchanges + 1, 0
        return exchange.headers

    def _land(self) -> None:
        """Apply the exchange under way, if any."""
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            return
        ranks, momentum = self._coordinator.peers.size, self._coordinator.settings.outer_momentum
        for array, result in zip(exchange.arrays, exchange.finish(), strict=True):
            with array.landing() as (shared, residual):
                total = list(map(array.without_replaced, result.total))
                for entries in map(array.without_replaced, result.removed):
                    add_entries(residual, entries, -1)
                for entries in total:
                    add_entries(shared, entries, -self.outer_lr / ranks)
                if (velocity := self._velocities.get(array)) is not None:  # Nesterov's, as in SGD
                    velocity.mul_(momentum)
                    for entries in total:
                        add_entries(velocity, entries, 1 / ranks)
                    shared.sub_(velocity, alpha=self.outer_lr * momentum)
        sent, dense = -(-exchange.sent_bytes // exchange.steps), self._dense_bytes_a_step
        self.last_step = Traffic(exchange.threshold, exchange.density, sent, dense)


def _members(arrays: Iterable[SharedWeights]) -> Iterator[tuple[SharedWeights, int, str]]:
    """Each parameter's array, its index there, and its name."""
    return ((array, *each) for array in arrays for each in enumerate(array.parameters))
