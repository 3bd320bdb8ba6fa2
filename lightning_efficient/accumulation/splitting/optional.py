"""Splitting that nobody insists on: a batch runs as it is until it is known not to fit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_efficient._compat.torch_wrappers import collectives_so_far
from lightning_efficient._shared.context import StartOver
from lightning_efficient._shared.isolation import before_collectives
from lightning_efficient._shared.memory import is_out_of_memory
from lightning_efficient._shared.peers import Peers, world_group
from lightning_efficient._shared.schedules import optimizer_settings
from lightning_efficient._shared.sharding import reshard
from lightning_efficient.accumulation.passes import Pass, Passes, ShardedPasses
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.splitting.cutting import CannotSplit, Part, samples_in
from lightning_efficient.accumulation.splitting.inside import NoSaving
from lightning_efficient.accumulation.splitting.logged import Recorder
from lightning_efficient.accumulation.splitting.part_loop import Step
from lightning_efficient.accumulation.splitting.results import BatchResult
from lightning_efficient.accumulation.splitting.splitter import Splitter
from lightning_efficient.accumulation.splitting.trial import is_fatal

SETTINGS = Settings(None, True, "micro_batch", "auto")
"""Each batch counts alike, as it does in a loop that knows nothing of weights."""

_UNFORESEEN = (
    "By its rehearsal, this batch needed half the memory at most, so it is not tried again. To "
    "keep more in reserve, give `auto_callbacks` a smaller `device_memory`."
)


class OptionalSplitter(Splitter):
    """Leaves a whole batch's backward pass to its caller, and gives up where others would raise.

    Args:
        before_parts: Is called before a batch is split.
        on_obstacle: Is told why batches stay whole from now on.

    Attributes:
        is_split: Whether the latest batch was.
        has_room: The coming batch is far from filling the memory. It then runs with no way back,
            since a record of the model would cost each step more than a retry is worth.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        record: Recorder,
        before_parts: Callable[[], None],
        on_obstacle: Callable[[str], None],
    ) -> None:
        super().__init__(module, parameters, SETTINGS, record)
        self._before_parts, self._on_obstacle = before_parts, on_obstacle
        self._parameters = parameters
        self.is_split = self.has_room = False

    @property
    def obstacle(self) -> str | None:
        """A rank whose batch fits takes no notice of the others, so the step must not either."""
        if "communicates" in (self._cause or ""):
            return self._explained("their batches may run whole")
        return super().obstacle

    def examine(self, step: Step, batch: Any) -> None:
        """Whatever goes wrong in it is an obstacle."""
        try:
            if self.obstacle is None:
                super().examine(step, batch)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            self._give_up(error)

    def run(self, step: Step, batch: Any, length: int, passes: Passes) -> BatchResult:
        """Run ``step`` on a batch, in a window of ``length`` batches."""
        if not isinstance(passes, ShardedPasses):
            if self._is_roomy() or samples_in(batch) is None:  # which no new attempt could cut
                return self._run_whole(step, batch)
            return super().run(step, batch, length, passes)
        # Each part is a collective, so the ranks split together, or none does.
        own = [self._wants_parts(batch), self.obstacle is not None]
        wishes, obstacles = self._context.peers(passes.device).gather(own)
        self.is_split = any(wishes) and not any(obstacles)
        result = self._run_together(step, batch, length, passes) if self.is_split else None
        return self._run_whole(step, batch) if result is None else result

    def _run_together(
        self, step: Step, batch: Any, length: int, passes: Passes
    ) -> BatchResult | None:
        """None if the batch must run whole, which the ranks then agree on."""
        self._before_parts()
        earlier = {x: None if x.grad is None else x.grad.clone() for x in self._parameters()}
        snapshot, failures = self._snapshot(batch), list[Exception]()
        rates = optimizer_settings(self._module)
        passes.window.clear()
        passes.window.fix_guess(length)  # so that earlier batches' gradients stay as they are
        try:
            self._is_counted = False
            return self._attempt(partial(_noting, failures, step), batch, length, passes)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # The splitter's own refusals come on all ranks at once. The step's errors may not.
            is_joint = (
                self._all_have_failed() if error in failures else isinstance(error, ValueError)
            )
            if not (is_joint and snapshot.restore()):
                raise
            self._give_up(error)
        finally:
            snapshot.note_writes()
        rates.restore()
        passes.window.reduction.discard()
        reshard(self._module)
        for parameter, gradient in earlier.items():
            parameter.grad = gradient
        return None

    def _all_have_failed(self) -> bool:
        """After the same number of collectives, or else they could not go on together."""
        assert self._context.sharding is not None
        point = collectives_so_far(self._context.sharding.shard_group)
        return Peers(world_group()).all_arrive(f"failed after {point}")

    def _attempt(self, step: Step, batch: Any, length: int, passes: Passes) -> BatchResult:
        if isinstance(passes, ShardedPasses):
            return super()._attempt(step, batch, length, passes)
        if not self._wants_parts(batch):
            with self._record() as logs:  # or an attempt that fails would be logged too
                return self._run_whole(step, batch)._replace(logs=logs)
        self.is_split = True
        self._before_parts()
        try:
            return super()._attempt(partial(self._run_alone, step), batch, length, passes)
        except Exception as error:
            if is_fatal(error) or isinstance(error, NoSaving):
                raise
            self._give_up(error)
            raise StartOver from None

    def _run_alone(self, step: Step, part: Any) -> Any:
        """Another rank may run its batch whole, and would not join a collective a second time."""
        if self._context.world_size == 1:
            return step(part)
        with before_collectives(self._stop_for_collective):
            return step(part)

    def _stop_for_collective(self) -> NoReturn:
        self.rule_out("The step communicates with other ranks, whose batches may run whole.")
        raise StartOver

    def _run_inside(self, run: Callable[..., BatchResult], whole: Part) -> BatchResult:
        if self.obstacle is not None:
            raise NoSaving("their batches may run whole")
        return super()._run_inside(run, whole)

    def _run_whole(self, step: Step, batch: Any) -> BatchResult:
        self.is_split = False
        if self.obstacle is not None and self._is_too_large(batch):
            self._on_obstacle(self.obstacle)
        try:
            output = step(batch)
        except RuntimeError as error:
            if self._is_roomy() and is_out_of_memory(error):
                error.add_note(_UNFORESEEN)
            raise
        return BatchResult(output, 1.0, Pass(None, 1.0, 1.0, output is not None), False, {})

    def _shrink(self, error: RuntimeError, batch: Any) -> None:
        if not self.is_split:
            self.last_size = self.last_largest = samples_in(batch) or 0
        super()._shrink(error, batch)

    def _wants_parts(self, batch: Any) -> bool:
        return self.obstacle is None and self._is_too_large(batch) and self.can_cut(batch)

    def _is_too_large(self, batch: Any) -> bool:
        size = None if self._is_roomy() else self._current_size()
        return size is not None and size < (samples_in(batch) or 0)

    def _is_roomy(self) -> bool:
        return self.has_room and self.size is None

    def _give_up(self, error: Exception) -> None:
        is_explained = isinstance(error, CannotSplit)
        name = type(error).__name__
        self.rule_out(str(error) if is_explained else f"In parts, the step meets {name}: {error}")
        self._on_obstacle(self.obstacle or "")


def _noting(failures: list[Exception], step: Step, batch: Any) -> Any:
    try:
        return step(batch)
    except Exception as error:
        failures.append(error)
        raise
