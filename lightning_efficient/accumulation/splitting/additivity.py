"""Finding out whether a step adds up over parts: a few samples run together, and then apart."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.gradients import accelerator_of
from lightning_efficient._shared.memory import unless_out_of_memory
from lightning_efficient._shared.rehearsal import NeedsIterator
from lightning_efficient._shared.schedules import optimizer_settings
from lightning_efficient.accumulation.losses import checked_loss
from lightning_efficient.accumulation.splitting.comparison import Comparison, Differs, Run
from lightning_efficient.accumulation.splitting.cutting import (
    Part,
    Split,
)
from lightning_efficient.accumulation.splitting.groups import (
    GROUPS,
    WITHOUT_SINGLES,
    group_size,
    groups_of,
)
from lightning_efficient.accumulation.splitting.logged import LogKey, Recorder
from lightning_efficient.accumulation.splitting.results import PartResult, numbers_in
from lightning_efficient.accumulation.splitting.shares import Rule, Shares
from lightning_efficient.accumulation.splitting.trial import (
    SEED,
    Trial,
    is_fatal,
)
from lightning_efficient.accumulation.splitting.widening import HALVES
from lightning_efficient.accumulation.weights.weigher import Weight


@dataclass
class Finding:
    """What a check has shown.

    Attributes:
        cause: Why the step does not add up, as the end of a sentence about it. None if it does.
        rules: Those by which the losses may join.
        log_rules: The same for each logged value.
        is_conclusive: Whether any group of samples gave a finite loss.
        is_empty: Whether one had nothing to average, as when all its labels are ignored.
        shared_draws: The sources of random numbers that are drawn once, however many samples.
    """

    cause: str | None = None
    rules: list[Rule] = field(default_factory=lambda: list(get_args(Rule)))
    log_rules: dict[LogKey, set[str]] = field(default_factory=dict)
    is_conclusive: bool = False
    is_empty: bool = False
    draws_for_batch: bool = False
    has_dead_weights: bool = False
    shared_draws: set[int | str] = field(default_factory=set)


class StepCheck:
    """Compares groups of a batch's samples with their own parts, in the memory of one part."""

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        split: Split | None,
        weight: Weight,
        record: Recorder,
    ) -> None:
        self._module, self._parameters, self._record = module, parameters, record
        self._split = split
        self._weight: Weight = weight if callable(weight) else "auto"

    def __call__(
        self, step: Callable[[Any], Any], batch: Any, size: int, is_strict: bool
    ) -> Finding:
        """Check a step that is to run on parts of ``size`` samples.

        A gradient shows more than a loss does, and takes two samples with their graph. Unless
        ``is_strict``, they are tried even if a part has only one.
        """
        check = partial(self._check, step, batch, size)
        finding = None if is_strict or size > 3 else unless_out_of_memory(check, 2)
        try:
            return finding or check(1)
        except RuntimeError as error:
            error.add_note("This was the check of the split, which `exact=False` turns off.")
            raise

    def _check(self, step: Callable[[Any], Any], batch: Any, size: int, least: int) -> Finding:
        narrows = torch.is_autocast_enabled(accelerator_of(self._module.parameters()).type)
        # The check runs in full precision, for which half weights must also be copied.
        is_half = any(each.dtype in HALVES for each in self._module.parameters())
        fitting = max(size // (3 if is_half else 2 if narrows else 1), least)
        attempts = [(samples := group_size(fitting), False)]
        if fitting < WITHOUT_SINGLES:  # `squeeze()`, for one, fails on a single sample
            attempts.append((WITHOUT_SINGLES, False))
        attempts.append((samples, True))  # some kernels take nothing but half precision
        causes = []
        for samples, autocasts in attempts:
            run = partial(self._run, step, autocasts=autocasts)
            try:
                return self._compare_groups(run, groups_of(batch, samples, self._split), fitting)
            except Differs as cause:
                return Finding(str(cause))
            except NeedsIterator as kind:
                return Finding(f"draws from an iterator (of type `{kind}`)")
            except Exception as error:
                if is_fatal(error):
                    raise
                causes.append(f"fails on a few of the batch's samples, with {error!r}")
        return Finding(causes[0])

    def _compare_groups(
        self, run: Callable[..., Run], groups: Iterator[tuple[Part, list[Part]]], fitting: int
    ) -> Finding:
        finding, strikes, telling = Finding(), Counter[Rule](), Counter[LogKey]()
        for turn, (group, pieces) in enumerate(groups):
            if turn >= GROUPS and all(
                _is_settled(finding.log_rules.get(key), n) for key, n in telling.items()
            ):
                break
            run_whole = partial(run, group, [group], turn)
            # A group that is larger than a part may not fit with its graph.
            seed = 1.0 if group.samples <= fitting else None
            try:
                whole = run_whole(seed)
            except RuntimeError as error:  # a step may run a backward pass of its own
                if seed or "require grad" not in str(error):
                    raise
                whole = run_whole(seed := 1.0)
            if (loss := whole.parts[0].output) is None:
                continue
            apart = run(group, pieces, turn, SEED)
            if all(part.output is not None and not part.divisor for part in apart.parts):
                finding.is_empty = True
                if not (loss.isfinite() and loss):
                    continue
            elif not loss.isfinite():
                continue
            comparison = Comparison(whole, apart, partial(run_whole, seed, jitters=True))
            if seed is None:
                comparison.check_backward(run(group, pieces, turn, 1.0))
            strikes += comparison.strikes(finding.rules)
            finding.rules = [rule for rule in finding.rules if strikes[rule] < 2]
            if not finding.rules:
                raise Differs("has a loss or a gradient that does not add up over parts")
            comparison.check_buffers()
            for key, rules in comparison.log_rules(finding.rules[0]).items():
                finding.log_rules[key] = rules & finding.log_rules.get(key, rules)
            telling.update(comparison.telling_logs())
            finding.is_conclusive = True
            finding.draws_for_batch |= apart.trial.draws_for_batch
            finding.shared_draws |= whole.trial.shared_draws(apart.trial)
            finding.has_dead_weights |= (apart if seed is None else whole).trial.has_dead_weights
        finding.rules.sort(key=strikes.__getitem__)
        return finding

    def _run(
        self,
        step: Callable[[Any], Any],
        group: Part,
        parts: Sequence[Part],
        turn: int,
        seed: float | None,
        *,
        autocasts: bool,
        jitters: bool = False,
    ) -> Run:
        """The parts run in turn, so that each meets the state that the last has left."""
        trial, shares = Trial(self._module, turn, jitters=jitters), Shares(self._weight)
        results, gradients, parameters = [], [], self._parameters()
        rates = optimizer_settings(self._module)
        shares.begin(group.batch, parts)
        with (
            trial.running([part.batch for part in parts], autocasts=autocasts) as batches,
            torch.set_grad_enabled(seed is not None),
        ):
            for index, (part, batch) in enumerate(zip(parts, batches, strict=True)):
                with self._record() as logs:
                    output, count = shares.run(partial(step, batch), part, index)
                loss = None if output is None else checked_loss(output).reshape(())
                logs |= numbers_in(output)
                del output
                gradient = None
                if seed and loss is not None and loss.requires_grad:
                    gradient = trial.gradient_of(loss, parameters, seed)
                trial.repeat_draws()
                loss = None if loss is None else loss.detach().cpu().double()
                divisor = 0.0 if loss is None else float(count.value)
                results.append(PartResult(loss, divisor, part.samples, logs))
                gradients.append(gradient)
            # Under FSDP2 all ranks run the same passes, so there the numbers alone decide.
            if trial.has_communicated and context_of(self._module).sharding is None:
                raise Differs("communicates with other ranks")
            if not rates.is_unchanged():
                raise Differs("changes its optimizer or its scheduler")
            if name := trial.written_weight():
                raise Differs(f"changes the parameter `{name}`")
            return Run(results, gradients, trial.buffers(), shares, trial)


def _is_settled(rules: set[str] | None, telling: int) -> bool:
    """Whether enough groups had parts of different values. Any order statistic is often one's."""
    return not rules or telling >= (12 if rules <= {"max", "min", "last"} else 3)
