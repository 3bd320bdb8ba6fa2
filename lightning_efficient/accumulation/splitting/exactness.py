"""What is known of a step, and when that must be checked again."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.generators import Accessor, global_generators
from lightning_efficient._shared.gradients import accelerator_of
from lightning_efficient._shared.graph import kinds_of_nodes
from lightning_efficient.accumulation.losses import loss_in
from lightning_efficient.accumulation.splitting.additivity import Finding, StepCheck
from lightning_efficient.accumulation.splitting.logged import LogKey
from lightning_efficient.accumulation.splitting.novelty import CallSigns, signs_of_batch
from lightning_efficient.accumulation.splitting.shared_draws import SCALARS, SharedDraws
from lightning_efficient.accumulation.splitting.shares import Rule

Result = TypeVar("Result")

_LOG = logging.getLogger(__name__)

# A term may grow from nothing without any new call, so checks also come at ever longer intervals.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 64, 2048
_FREE_CHECKS = 16  # for new signs, and then as many as the square root of the number of batches
_CHECKS_OF_A_DOUBT = 4


class Exactness:
    """Decides, batch by batch, whether the step may run once for each part.

    Attributes:
        cause: Why it may not, from now on, as the end of a sentence about the step.
        is_due: Whether this batch is one of those on which all is checked anyway.
    """

    def __init__(self, module: nn.Module, check: StepCheck) -> None:
        self._module, self._check = module, check
        self.cause: str | None = None
        self.rule: Rule = "divisors"
        self._rules = Finding().rules  # those that all checks have left
        self.log_rules: dict[LogKey, set[str]] = {}
        self._signs, self._doubts = set[Hashable](), Counter[Hashable]()
        self._draws, self._shared_draws = SharedDraws(), set[int | str]()
        self._batches = self._checks = self._next_due = 0
        self.is_due = self._is_checked = self._has_changed = self._has_warned = False
        self._watches_all = self._is_compiled = self._is_planned = False
        self._states: list[Any] | None = None  # of the generators, before the latest watched part

    def begin_batch(self) -> None:
        """Count a batch that is split."""
        self.is_due, self._is_checked = self._batches >= self._next_due, False
        self._batches += 1
        if self.is_due:
            self._next_due = self._batches + min(
                max(3 * self._batches, _FIRST_INTERVAL), _LONGEST_INTERVAL
            )

    def adds_up(self, step: Callable[[Any], Any], batch: Any, size: int) -> bool:
        """Whether this batch can run in parts of that size. It is checked if anything is new."""
        if self.cause is not None:
            return False
        signs = set(signs_of_batch(batch))
        if self._has_changed or (not self._is_checked and (self.is_due or self._is_new(signs))):
            finding = self._check_from(
                self._states if self._has_changed else None, step, batch, size
            )
            self._is_checked, self._has_changed, self._checks = True, False, self._checks + 1
            self._adopt(finding)
            if not finding.is_conclusive or (finding.has_dead_weights and self._checks == 1):
                self._next_due = self._batches
            self._signs |= signs
            return self.cause is None and (finding.is_conclusive or finding.is_empty)
        return True

    def glance(self, step: Callable[[Any], Any], batch: Any) -> None:
        """Check in the memory of one sample, before the size of the parts is chosen."""
        self._is_planned = True
        if self.cause is None:
            self._adopt(self._check(step, batch, 1, is_strict=True))

    def watch(self, step: Callable[[], Result], index: int, least: int) -> Result:
        """Run a part's forward pass with the batch's draws. The smallest has ``least`` samples."""
        if not index:
            self._sharing = frozenset(self._shared_draws)
        if not self._sharing:
            return self._watch(step, index)
        self._draws.begin_part(index, least, self._generators(), self._sharing)
        with self._draws if SCALARS in self._sharing else nullcontext():
            return self._watch(step, index)

    def _generators(self) -> list[Accessor]:
        return global_generators(frozenset([accelerator_of(self._module.parameters())]))

    def _watch(self, step: Callable[[], Result], index: int) -> Result:
        """Note whether it calls anything new."""
        if index and not self._watches_all:
            return step()
        states = [each.get() for each in self._generators()] if index else None
        with CallSigns() as calls:
            output = step()
        self._is_compiled |= calls.saw_compiler
        self._watches_all |= calls.saw_compiler  # or it would be compiled again without the mode
        if self._is_compiled and (loss := loss_in(output)) is not None:
            calls.signs |= kinds_of_nodes(loss)
        if self.note(calls.signs):
            self._states = states
        return output

    @property
    def has_changed(self) -> bool:
        """Whether the step has shown something that the latest check did not cover."""
        return self._has_changed

    def note(self, signs: set[Hashable], doubts: Iterable[Hashable] = ()) -> bool:
        """Hear of what the step does, and of logs whose rule is in doubt. Tells if that is new."""
        self._doubts.update(doubts := list(doubts))
        if self._is_checked:
            self._signs |= signs
        elif self._is_new(signs) or any(self._doubts[x] <= _CHECKS_OF_A_DOUBT for x in doubts):
            self._has_changed, self._states = True, None
        return self._has_changed

    def give_up(self, cause: str) -> None:
        """From now on the step does not run on parts."""
        if self.cause is None:
            self.cause = cause
            _LOG.info("The step %s, so it will see each batch whole.", cause)

    def _is_new(self, signs: set[Hashable]) -> bool:
        return not signs <= self._signs and self._checks < _FREE_CHECKS + math.sqrt(self._batches)

    def _check_from(
        self, states: list[Any] | None, step: Callable[[Any], Any], batch: Any, size: int
    ) -> Finding:
        """A branch that a part took by chance shows only with the generators as it found them."""
        generators = self._generators()
        present = [each.get() for each in generators]
        try:
            for generator, state in zip(generators, states or present, strict=True):
                generator.set(state)
            return self._check(step, batch, size, is_strict=self._is_planned)
        finally:
            for generator, state in zip(generators, present, strict=True):
                generator.set(state)
            torch.clear_autocast_cache()

    def _adopt(self, finding: Finding) -> None:
        if finding.cause is not None:
            self.give_up(finding.cause)
            return
        # What an earlier check covered may come back without another, as when tasks take turns.
        self._rules = [rule for rule in finding.rules if rule in self._rules]
        if not self._rules:
            self.give_up("has changed what its loss is divided by")
            return
        self.rule = self.rule if self.rule in self._rules else self._rules[0]
        self._watches_all |= finding.draws_for_batch
        self._shared_draws = finding.shared_draws
        for key, rules in finding.log_rules.items():
            self.log_rules[key] = rules & self.log_rules.get(key, rules) or rules
            if rules:
                continue
            verb = "returns" if key.is_output else "logs"
            cause = f"{verb} `{key.name}`, whose value cannot be had from those of parts"
            if context_of(self._module).sharding is None:
                self.give_up(cause)
            elif not self._has_warned:  # the gradient is right, and FSDP2 knows no other way
                self._has_warned = True
                warnings.warn(
                    f"The step {cause}, so under FSDP2 their mean is logged. Return what "
                    "it is computed from, and log it in `on_train_batch_end`.",
                    stacklevel=2,
                )
