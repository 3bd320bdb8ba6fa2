"""Running each batch in parts, and starting over when memory runs out or the step has changed."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.context import PartWatcher, StartOver, context_of
from lightning_efficient._shared.memory import free_memory, is_out_of_memory
from lightning_efficient._shared.rehearsal import NeedsIterator
from lightning_efficient._shared.rewind import Snapshot
from lightning_efficient._shared.schedules import optimizer_settings
from lightning_efficient._shared.write_history import WriteHistory
from lightning_efficient.accumulation.passes import Passes, ShardedPasses
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.splitting.additivity import StepCheck
from lightning_efficient.accumulation.splitting.cutting import (
    CannotSplit,
    Part,
    copied,
    count_samples,
    holds_iterator,
    refined,
    samples_in,
    split_batch,
)
from lightning_efficient.accumulation.splitting.exactness import Exactness
from lightning_efficient.accumulation.splitting.inside import NoSaving, PartsInside
from lightning_efficient.accumulation.splitting.logged import Recorder
from lightning_efficient.accumulation.splitting.part_loop import PartLoop, Step
from lightning_efficient.accumulation.splitting.results import BatchResult

ADDS_UP, DOES_NOT, REFUSED = range(3)
"""What a rank has found. The highest holds for all."""

_LOG = logging.getLogger(__name__)

_NO_SMALLER = (
    "A single sample does not fit in memory, so `micro_batch_size='auto'` can split no further. "
    "Add `ActivationCheckpointing()`, or shorten the samples. A window of several batches also "
    "holds a second set of gradients: let the loader yield the whole batch instead. The "
    "check of a split runs two samples without their graph, and `exact=False` turns it off."
)
_NO_WAY_BACK = (
    "The batch cannot be started over: it holds an iterator, or the step had communicated, "
    "initialized a lazy module, or changed a large tensor in place without warning. Use a list, "
    "run one forward pass before `fit`, or make that change out of place. If memory ran out, a "
    "number for `micro_batch_size` or a `memory_budget` avoids that."
)
_NO_RETRY = (
    "Under FSDP2, `micro_batch_size='auto'` cannot start a batch over when it runs out of memory, "
    "because the other ranks wait for this one. Give a number, or add "
    "`ActivationCheckpointing(memory_budget=...)`, which chooses the size beforehand."
)
_WAYS_OUT = (
    "ActivationCheckpointing alone is exact. Or give GradientAccumulator or `accumulate` "
    "`exact=False` to let each part count as a batch of its own, as ghost batch norm does. A batch "
    "norm splits exactly in eval mode, as GroupNorm and LayerNorm do. If the batch is cut in the "
    "wrong places, pass `split=lambda batch, size: [...]`."
)


class Splitter:
    """Chooses the size of a batch's parts, and whether the step or only its modules run on them.

    Args:
        parameters: Lists those that may receive gradients.

    Attributes:
        size: The most samples in a part. None is no limit.
        last_size: The limit on the latest batch's parts or, without one, its samples.
        last_largest: The samples in the largest of those parts.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        settings: Settings,
        record: Recorder,
    ) -> None:
        self._module, self._context, self._record = module, context_of(module), record
        size, self._split = settings.micro_batch_size, settings.split
        self.is_automatic, self.size = size == "auto", None if size == "auto" else size
        self.last_size = self.last_largest = 0
        self._obstacle: str | None = None
        self._before: tuple[int | None] | None = None  # the collectives before a running attempt
        check = StepCheck(module, parameters, settings.split, settings.weight, record)
        self._exactness = Exactness(module, check) if settings.exact else None
        self._inside = PartsInside(module, record)
        self._loop = PartLoop(module, parameters, settings, record, self._exactness)
        self._writes = WriteHistory(for_retries=True)
        if not self.is_automatic:  # the first batch never starts over, so it needs no trial copies
            self._writes.note_call([])
        self._has_glanced = self._has_surveyed = self._has_run = self._is_counted = False

    @property
    def cuts_inside(self) -> bool:
        """Whether the step sees each batch whole, and only its modules run in parts."""
        return self._cause is not None and self.obstacle is None

    @property
    def obstacle(self) -> str | None:
        """Why no split of the step's batches is exact, if that is known."""
        if self._cause is not None and self._context.sharding is not None:
            return self._explained("under FSDP2 its modules cannot run in parts inside it")
        return self._obstacle

    @property
    def finding(self) -> int:
        """What the other ranks should know."""
        return ADDS_UP if self._cause is None else DOES_NOT

    @property
    def _cause(self) -> str | None:
        return None if self._exactness is None else self._exactness.cause

    def hear(self, finding: int) -> None:
        """Adopt the highest finding of all ranks."""
        if finding == REFUSED:
            raise CannotSplit("Another rank cannot split its batch. Its error gives the cause.")
        if finding == DOES_NOT and self._exactness is not None:
            self._exactness.give_up("does not add up over the parts of another rank's batch")

    def rule_out(self, obstacle: str) -> None:
        """Let an automatic size leave batches whole from now on, for this reason."""
        self._obstacle = self._obstacle or obstacle

    def limit(self, size: int | None) -> None:
        """Let an automatic size go on from one that was found earlier, or elsewhere."""
        if self.is_automatic:
            self.size = size

    def can_start_over(self) -> bool:
        """Whether a batch is running that has yet to communicate, and so can begin again."""
        return self._before == (torch_wrappers.collectives_so_far(self._context.group),)

    def can_cut(self, batch: Any) -> bool:
        """False for a batch that can only run whole."""
        return self._why_not(batch) is None

    def count(self, batch: Any) -> int:
        """The samples in a batch."""
        return count_samples(batch, self._split)

    def parts(self, batch: Any, size: int) -> list[Any]:
        """The batch in parts of at most ``size`` samples."""
        return [part.batch for part in split_batch(batch, size, self._split)]

    def examine(self, step: Step, batch: Any) -> None:
        """Find out, once, how the step can be split, before a plan relies on that."""
        is_due = not self._has_glanced or (self.cuts_inside and not self._has_surveyed)
        if not is_due or self._exactness is None or not self.can_cut(batch):
            return
        if (samples := self.count(batch)) <= (1 if self.is_automatic else self.size or 1):
            return
        try:
            self._has_glanced = True
            self._exactness.glance(step, batch)
            if self.cuts_inside:
                self._has_surveyed = True
                self._inside.survey(step, batch, samples)
        except NoSaving as reason:
            self._obstacle = self._explained(reason)
        except NeedsIterator:  # the plan's own rehearsal deals with that
            pass
        except RuntimeError as error:
            if not is_out_of_memory(error):  # and with this
                raise

    def rehearsing_inside(
        self, batch: Any, size: int, watcher: PartWatcher
    ) -> AbstractContextManager[None]:
        """Surrounds a rehearsal of the whole batch, whose modules each run one part for all."""
        return self._inside.cutting(self.count(batch), size, watcher)

    def run(self, step: Step, batch: Any, length: int, passes: Passes) -> BatchResult:
        """Run ``step`` on a batch, in a window of ``length`` batches."""
        self._is_counted, attempt = False, partial(self._attempt, step, batch, length, passes)
        if not isinstance(passes, ShardedPasses):  # then nothing is sent until all parts have run
            return self._starting_over(attempt, batch)
        if self.is_automatic and not self.last_size and self._current_size() is None:
            warnings.warn(_NO_RETRY, stacklevel=2)
        try:
            return attempt()
        except RuntimeError as error:
            if self.is_automatic and is_out_of_memory(error):
                raise torch.OutOfMemoryError(_NO_RETRY) from error
            raise

    def before_reduction(self, passes: Passes) -> None:
        """Call this before a window's last backward pass."""
        self._loop.before_reduction(passes)

    def _current_size(self) -> int | None:
        planned = self._context.planned_part_size if self.is_automatic else None
        return min(filter(None, (self.size, planned)), default=None)

    def _why_not(self, batch: Any) -> str | None:
        try:
            if self._split is None:
                split_batch(batch, max(self.count(batch) - 1, 1), None)
        except CannotSplit as error:
            return str(error)
        return None

    def _snapshot(self, batch: Any) -> Snapshot:
        return Snapshot([self._module], [batch], self._writes)

    def _starting_over(self, attempt: Callable[[], BatchResult], batch: Any) -> BatchResult:
        snapshot, rates = self._snapshot(batch), optimizer_settings(self._module)
        collectives = partial(torch_wrappers.collectives_so_far, self._context.group)
        try:
            while True:
                self._before = (before := collectives(),)
                try:
                    return attempt()
                except StartOver:
                    can_repeat = True  # a step that has begun to communicate does so on all ranks
                except NoSaving as reason:
                    self._obstacle, can_repeat = self._explained(reason), before == collectives()
                    if not (self.is_automatic and can_repeat):
                        raise CannotSplit(self.obstacle) from None
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    can_repeat = before == collectives() and not holds_iterator(batch)
                    self._shrink(error, batch)
                    if not (can_repeat and snapshot.restore()):
                        raise torch.OutOfMemoryError(_NO_WAY_BACK) from error
                if not snapshot.restore():
                    raise CannotSplit(_NO_WAY_BACK)
                rates.restore()
                torch.clear_autocast_cache()
                free_memory()
        finally:
            self._before = None
            snapshot.note_writes()

    def _shrink(self, error: RuntimeError, batch: Any) -> None:
        """Halve the size after memory ran out, or raise what the user can do."""
        if self.cuts_inside:
            error.add_note(
                f"The step {self._cause}, so it sees the whole batch, and only its modules "
                f"run in parts. What it computes outside them must fit whole. {_WAYS_OUT}"
            )
        if not self.is_automatic:
            raise error
        if reason := self.obstacle or self._why_not(batch):
            raise torch.OutOfMemoryError(f"The batch does not fit whole. {reason}") from error
        if (size := min(self.last_size, self.last_largest)) <= 1:
            raise torch.OutOfMemoryError(_NO_SMALLER) from error
        self.size = math.ceil(size / 2)
        _LOG.warning("Out of memory with %d samples at once. Trying %d.", size, self.size)

    def _attempt(self, step: Step, batch: Any, length: int, passes: Passes) -> BatchResult:
        size = None if self.is_automatic and self.obstacle else self._current_size()
        try:
            parts = split_batch(batch, size, self._split)
        except CannotSplit:
            if not self.is_automatic:
                raise
            parts = [Part(batch, samples_in(batch) or 0)]  # it may well fit
        self.last_size = size or parts[0].samples
        parts = refined(parts, number := passes.agree_on_number(len(parts)), self._split)
        self.last_largest = max(part.samples for part in parts)
        run = partial(self._loop.run, step, batch, length=length, passes=passes)
        if (exactness := self._exactness) is None or number == 1:
            return run(parts, number)
        if not self._is_counted:
            self._is_counted = True
            exactness.begin_batch()
            self._initialize(step, parts[0])
        check = partial(exactness.adds_up, step, batch, self.last_largest)
        if isinstance(passes, ShardedPasses):
            return self._run_sharded(
                partial(run, parts, number), check if len(parts) > 1 else None, passes
            )
        if check():
            return run(parts, number)
        if exactness.is_due:
            self._inside.forget()
        return self._run_inside(run, Part(batch, sum(part.samples for part in parts)))

    def _run_inside(self, run: Callable[..., BatchResult], whole: Part) -> BatchResult:
        with self._inside.cutting(whole.samples, self.last_largest):
            return run([whole], 1, end_forward=self._inside.end_forward)

    def _run_sharded(
        self, run: Callable[..., BatchResult], check: Callable[[], bool] | None, passes: Passes
    ) -> BatchResult:
        """A batch cannot start over here, so a step that changes is checked between two parts."""
        exactness = self._exactness
        assert exactness is not None

        def agree() -> None:
            if passes.agree_on_number(self.finding):
                self.hear(DOES_NOT)
                raise CannotSplit(self.obstacle)

        def check_again() -> None:
            if check is not None and exactness.has_changed:
                rule = exactness.rule
                check()
                if rule != exactness.rule:
                    exactness.give_up("has changed what its loss is divided by")

        if check is not None:
            check()
        agree()
        result = run(between_parts=check_again)
        agree()
        return result

    def _initialize(self, step: Step, part: Part) -> None:
        """No rehearsal could undo what the first call does to a lazy module."""
        if not self._has_run and any(map(is_lazy, self._module.parameters())):
            with torch.no_grad(), self._record():
                step(copied(part.batch))
            torch.clear_autocast_cache()
        self._has_run = True

    def _explained(self, reason: NoSaving | str) -> str:
        cause = self._cause or "gives no finite loss on a few of the batch's samples"
        return (
            f"`micro_batch_size` cannot split this batch exactly: the step {cause}, and "
            f"{reason}. {_WAYS_OUT}"
        )
