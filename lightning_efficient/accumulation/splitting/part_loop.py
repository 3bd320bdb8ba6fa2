"""The loop over a batch's parts, up to the one backward pass that stands for the whole."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.context import StartOver, context_of
from lightning_efficient._shared.schedules import optimizer_settings
from lightning_efficient.accumulation.losses import checked_loss
from lightning_efficient.accumulation.passes import CountedStep, DDPPasses, Passes, ShardedPasses
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.splitting.cutting import Part, copied
from lightning_efficient.accumulation.splitting.exactness import Exactness
from lightning_efficient.accumulation.splitting.logged import Logs, Recorder, joined_logs
from lightning_efficient.accumulation.splitting.results import (
    BatchResult,
    PartResult,
    detached,
    joined,
    numbers_in,
    with_factors,
    with_loss,
)
from lightning_efficient.accumulation.splitting.sharded_parts import ShardedParts, ShareEstimate
from lightning_efficient.accumulation.splitting.shares import Shares
from lightning_efficient.accumulation.splitting.summed_parts import SummedParts
from lightning_efficient.accumulation.weights.weigher import Count

Step: TypeAlias = Callable[[Any], Any]
"""The training step, given a batch or a part."""

_COMMUNICATES = (
    "The step communicates with other ranks, as `all_gather` and SyncBatchNorm do, and "
    "would hang as soon as ranks run different numbers of parts. Remove `exact=False`, or give "
    "`micro_batch_size` a number and all ranks batches of one size."
)


class PartLoop:
    """Runs the step on each part, and joins their gradients, outputs and logs.

    Args:
        exactness: It watches the parts of a split batch. None leaves them unchecked.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        settings: Settings,
        record: Recorder,
        exactness: Exactness | None,
    ) -> None:
        self._module, self._context, self._parameters = module, context_of(module), parameters
        self._weight, self._may_fail = settings.weight, settings.micro_batch_size == "auto"
        self._record, self._exactness = record, exactness
        self._shares, self._estimate = Shares(settings.weight), ShareEstimate()
        self._abandoned: set[Tensor] = set()  # these lost a gradient when an attempt failed

    def run(
        self,
        step: Step,
        batch: Any,
        parts: list[Part],
        number: int,
        length: int,
        passes: Passes,
        end_forward: Callable[[], None] | None = None,
        between_parts: Callable[[], None] = lambda: None,
    ) -> BatchResult:
        """Run ``number`` passes, which under FSDP2 may be more than this rank has parts.

        ``end_forward`` follows a step whose modules ran in parts. ``between_parts`` deals with a
        step that has changed, which otherwise raises ``StartOver``.
        """
        exactness = self._exactness if len(parts) > 1 else None
        self._shares.begin(batch, parts, "divisors" if exactness is None else exactness.rule)
        is_sharded, results = isinstance(passes, ShardedPasses), list[PartResult]()
        rates = (
            optimizer_settings(self._module) if exactness is not None and not is_sharded else None
        )

        def run_part(index: int) -> tuple[Any, Count]:
            output, count = self._run_part(step, parts, index, results)
            if end_forward is not None and output is not None:
                end_forward()
            if exactness is not None and rates is not None:
                if not rates.is_unchanged():
                    exactness.give_up("changes its optimizer or its scheduler")
                if exactness.has_changed or exactness.cause is not None:
                    raise StartOver
            return output, count

        steps: list[CountedStep] = [partial(run_part, index) for index in range(len(parts))]
        before = self._collectives()
        if number == 1 and (is_sharded or not (self._may_fail or end_forward)):
            if not is_sharded:
                steps = [partial(next, iter([steps[0]()]))]
            # As without splitting, so DDP overlaps its reduction. But a step that communicates
            # must run its backward pass when those ranks do that split their batches.
            if is_sharded or before == self._collectives():
                output, coming = passes.forward(steps[0], length)
                return BatchResult(output, coming.weight, coming, output is None, results[0].logs)
        gradients: SummedParts | ShardedParts
        if isinstance(passes, ShardedPasses):
            # A rank with too few samples repeats its last part, without weight.
            fillers = [copied(parts[-1].batch) for _ in range(len(parts), number)]
            steps += [partial(self._without_weight, step, filler) for filler in fillers]
            self._estimate.begin(parts, self._weight)
            gradients = ShardedParts(
                self._context, passes, self._shares, self._estimate, between_parts
            )
        else:
            gradients = SummedParts(
                self._module,
                self._parameters(),
                passes,
                self._abandoned,
                has_communicated=partial(self._has_communicated, before, len(parts)),
            )
        gradients.run(steps, length)
        output, value, totals = joined(results, self._shares)
        logs = results[0].logs
        if len(parts) > 1:
            rules = {} if exactness is None else exactness.log_rules
            logs, doubts = joined_logs(with_factors(results, totals), rules)
            if returned := {key.name: logs.pop(key).value for key in [*logs] if key.is_output}:
                output |= returned
            is_new = exactness is not None and exactness.note(self._shares.signs(), doubts)
            if is_new and isinstance(gradients, SummedParts):
                self._abandoned.update(gradients.reached)
                raise StartOver
        coming, weight = gradients.hand_over(value, totals, length)
        output = None if value is None else with_loss(output, coming.loss)
        return BatchResult(output, weight, coming, any(x.output is None for x in results), logs)

    def before_reduction(self, passes: Passes) -> None:
        """DDP has noted the parameters that a failed attempt reached, and needs their gradients."""
        ddp = passes.reducer if isinstance(passes, DDPPasses) else None
        while self._abandoned and ddp is not None and ddp.find_unused_parameters:
            if (parameter := self._abandoned.pop()).grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _run_part(
        self, step: Step, parts: list[Part], index: int, results: list[PartResult]
    ) -> tuple[Any, Count]:
        part = parts[index]
        run: Callable[[], Any] = partial(step, part.batch)
        if len(parts) > 1 and self._exactness is not None:
            run = partial(self._exactness.watch, run, index, min(x.samples for x in parts))
        logs: Logs
        try:
            with self._record() as logs:
                output, count = self._shares.run(run, part, index)
        except Exception as error:
            if len(parts) > 1:
                error.add_note(
                    f"`micro_batch_size` gave the step {part.samples} of the batch's "
                    f"{sum(each.samples for each in parts)} samples. If the step works on whole "
                    "batches, the splitting caused this: say how to cut the batch with "
                    "`split=lambda batch, size: [...]`."
                )
            raise
        if output is None:
            results.append(PartResult(None, 0.0, part.samples, logs))
            return None, Count(0.0)
        checked_loss(output)
        if len(parts) > 1 and self._exactness is not None:
            logs |= numbers_in(output)
        divisor = 1.0 if isinstance(count.value, Tensor) else count.value  # of a lone part
        results.append(PartResult(detached(output), divisor, part.samples, logs))
        return output, count

    def _without_weight(self, step: Step, batch: Any) -> tuple[Any, Count]:
        with self._record():
            return step(batch), Count(0.0)

    def _collectives(self) -> int | None:
        return torch_wrappers.collectives_so_far(self._context.group)

    def _has_communicated(self, before: int | None, parts: int) -> bool:
        """Whether the step has, on a whole batch."""
        if before != self._collectives() and parts > 1 and self._may_fail and not self._exactness:
            raise ValueError(_COMMUNICATES)
        return parts == 1 and before != self._collectives()
