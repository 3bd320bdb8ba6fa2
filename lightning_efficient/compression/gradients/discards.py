"""Taking back a gradient that was reduced, and then cleared without a step.

By then its unsent part is in the residual, and what it released from there is gone with ``.grad``.
So a copy of the residual is kept from the end of the backward pass until the optimizer's update.

``zero_grad`` calls no hook, so ``.grad`` is examined whenever something is about to use it. Zeros
alone prove nothing: a small tensor often sends none of its entries. But a reduced gradient never
starts with a positive zero, clipping and unscaling keep a zero's sign, and ``zero_`` does not.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp import is_dtensor, local
from lightning_efficient._shared.hooks import weakly
from lightning_efficient.compression.gradients.compressor import Compressor, CountsSnapshot
from lightning_efficient.compression.gradients.exchange import Exchange
from lightning_efficient.compression.gradients.residuals import ResidualCopy
from lightning_efficient.compression.parameters import as_real, hookable

_SURGERY = (
    "A gradient of {!r} was cleared without a step, so gradient compression took it back, but "
    "`.grad` has since been replaced or added to, and may hold it after all. If you apply copies "
    "of cleared gradients, use `compress_gradients(..., may_discard=False)`. If not, keep the "
    "backward pass that you drop from reaching this parameter, as `toggle_optimizer` does."
)


class DiscardTracker:
    """Follows each parameter's reduced gradient until it is applied or cleared.

    Args:
        stepped: The names of those that an optimizer steps. Nothing shows when the others are
            updated, so their gradients count as applied.
        is_joining: Whether ``ddp.join()`` is in force.
        is_set_aside: Whether a parameter's gradient has left ``.grad`` only for a while.

    Attributes:
        is_on: Whether it keeps copies: from ``start`` until ``stop``.
    """

    def __init__(
        self,
        compressor: Compressor,
        parameters: Mapping[str, Tensor],
        stepped: Callable[[], set[str]],
        is_joining: Callable[[], bool],
        is_set_aside: Callable[[Tensor], bool],
    ) -> None:
        self._is_set_aside = is_set_aside
        self._compressor, self._stepped, self._is_joining = compressor, stepped, is_joining
        self._parameters = {name: each for name, each in parameters.items() if local(each).numel()}
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._copies: dict[str, ResidualCopy] = {}  # from before the gradients not yet applied
        self._mark: CountsSnapshot | None = None  # from before all of them, until any is applied
        self._cleared: set[str] = set()
        # Those taken back since their last update, each with any gradient that was reduced since.
        self._successors: dict[str, Tensor | None] = {}
        self._entries: dict[str, Tensor] = {}  # how many of each such gradient were not zero
        self._reached: set[str] = set()  # by a backward pass, since the last reduction
        self._handles: list[RemovableHandle] = []
        self.is_on = self._has_warned = False

    def start(self) -> None:
        """Until this is called, all gradients count as applied."""
        # Autograd never sees a sharded parameter.
        whole = {name: each for name, each in self._parameters.items() if not is_dtensor(each)}
        self.is_on, hook = True, weakly(self._before_accumulation)
        self._handles = [each.register_hook(partial(hook, name)) for name, each in hookable(whole)]

    def before_adding(self, parameters: Iterable[Tensor]) -> None:
        """Look at these gradients while they are still as the user left them."""
        if self.is_on:
            names = [self._names[id(each)] for each in parameters if id(each) in self._names]
            self._examine(names)
            self._reached.update(names)

    def end_pass(self) -> None:
        """A backward pass has been reduced, or has overflowed."""
        self._reached = set()

    def settle(self) -> None:
        """Take back what has been cleared. This communicates nothing."""
        self._examine(self._copies.keys() - self._reached)
        if self._cleared and self._is_joining():
            raise ValueError(
                "Gradients were cleared without a step under `ddp.join()`, where a rank that has "
                "run out of inputs could not take them back out of its residual. Skip the backward "
                "pass instead, or remove `join` and give all ranks the same number of steps."
            )
        self._successors |= dict.fromkeys(self._cleared)
        self._take_back(self._cleared)

    def before_update(self, parameters: Sequence[Tensor], skips: Tensor | None) -> None:
        """An optimizer is about to apply these gradients, unless a scaler's flag ``skips`` that."""
        if not self._copies:
            return
        names = self._copies.keys() & {self._names.get(id(each), "") for each in parameters}
        if skips is not None and skips.item():
            return
        self._reached -= names
        self.settle()
        self._refuse_surgery(names & self._successors.keys())
        for name in names & self._copies.keys():
            del self._copies[name]
            self._mark = None

    @contextmanager
    def around_commit(self, exchanges: Sequence[Exchange]) -> Iterator[None]:
        """Copy the residuals before, and mark the reduced gradients after."""
        # A rank that has joined runs no backward pass, and no step either.
        has_joined = self._is_joining() and not self._reached
        names = self._stepped() & self._parameters.keys() if self.is_on else set()
        if has_joined or not names:
            yield
            return
        names &= {name for each in exchanges for name in each.used_names()}
        if again := names & self._copies.keys():
            self._warn_of_repeats(self._parameters[again.pop()])
        if not self._copies:
            self._mark = self._compressor.mark()
        self._successors |= {n: self._parameters[n].grad for n in names & self._successors.keys()}
        groups = [each.group for each in exchanges]
        self._copies |= self._compressor.residuals.copy(groups, names - self._copies.keys())
        yield
        for group in groups:
            if self._successors:
                layout = group.layout
                self.note_reduced(dict(zip(layout.names, layout.gradients(), strict=True)))
            firsts = group.layout.first_entries()
            values = torch.stack(firsts)
            torch_ops.copy_all(firsts, values.where(values != 0, -0.0).unbind())

    def note_reduced(self, gradients: Mapping[str, Tensor]) -> None:
        """See these gradients as they go to ``.grad``."""
        names = gradients.keys() & self._successors.keys()
        self._entries |= {name: _count_entries(gradients[name]) for name in names}

    @contextmanager
    def without_unapplied(self) -> Iterator[None]:
        """For a save. No checkpoint holds ``.grad``, so a resumed run will never apply these."""
        self.settle()
        now = self._compressor.mark()
        if self._copies:
            self._compressor.rewind(self._copies, self._mark)
        try:
            yield
        finally:
            if self._copies:
                self._compressor.rewind(self._copies, now)

    def take_back_unapplied(self) -> None:
        """Whether or not it has been cleared."""
        self._take_back(set(self._copies))

    def remove(self) -> None:
        """Do that, and stop."""
        self.take_back_unapplied()
        self.stop()

    def stop(self) -> None:
        """Count all gradients as applied from now on, with those that are under way."""
        self.is_on, self._successors, self._copies, self._cleared = False, {}, {}, set()
        while self._handles:
            self._handles.pop().remove()

    def _before_accumulation(self, name: str, _: Tensor) -> None:
        if name in self._copies:
            self._examine([name])
        self._reached.add(name)

    def _examine(self, names: Iterable[str]) -> None:
        """Note which are cleared. It waits for the device only if some still have a gradient."""
        alike: dict[tuple[object, ...], dict[str, Tensor]] = {}
        for name in (self._copies.keys() & names) - self._cleared:
            if self._is_set_aside(self._parameters[name]):
                continue
            if (gradient := self._parameters[name].grad) is None:
                self._cleared.add(name)
            elif not gradient.is_sparse:
                values = as_real(local(gradient))
                alike.setdefault((values.device, values.dtype), {})[name] = values
        for gradients in alike.values():
            firsts = torch.stack([each.as_strided((), ()) for each in gradients.values()]).cpu()
            suspects = ((firsts == 0) & ~firsts.signbit()).tolist()
            for (name, values), is_suspect in zip(gradients.items(), suspects, strict=True):
                if is_suspect and not values.any():
                    self._cleared.add(name)

    def _take_back(self, names: set[str]) -> None:
        if copies := {name: self._copies.pop(name) for name in names}:
            self._compressor.rewind(copies, None if self._copies else self._mark)
        self._cleared = set()

    def _refuse_surgery(self, names: set[str]) -> None:
        """Gradient surgery copies each task's gradient, clears it, and combines the copies.

        That replaces ``.grad``, or fills some of its zeros, which clipping and masks never do.
        """
        suspects: dict[str, Tensor] = {}
        for name in names:
            reduced, entries = self._successors.pop(name), self._entries.pop(name, None)
            if reduced is None or (applied := self._parameters[name].grad) is None:
                continue
            if applied is not reduced:
                raise ValueError(_SURGERY.format(name))
            if entries is not None:
                suspects[name] = _count_entries(as_real(local(applied))) > 1.001 * entries
        if suspects and (flags := torch.stack(list(suspects.values()))).any():
            raise ValueError(_SURGERY.format(list(suspects)[int(flags.nonzero()[0])]))

    def _warn_of_repeats(self, parameter: Tensor) -> None:
        if not self._has_warned:
            self._has_warned = True
            hold_back = (
                "after `set_requires_all_reduce(False)`"
                if is_dtensor(parameter)
                else "under `no_sync()` or `optimizer.toggle_model(sync_grad=False)`"
            )
            warnings.warn(
                "Several backward passes were reduced for one step, which multiplies the traffic. "
                f"Use `lightning_efficient.accumulate`, or run all but the last {hold_back}.",
                stacklevel=2,
            )


def _count_entries(values: Tensor) -> Tensor:
    """Those that are not zero, without the temporary that ``count_nonzero`` makes."""
    wide = torch.promote_types(values.dtype, torch.float32)
    count: Tensor = torch.linalg.vector_norm(values.detach(), 0, dtype=wide)
    return count
