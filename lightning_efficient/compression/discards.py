"""Guards against reduced gradients that are never applied."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_efficient import _private
from lightning_efficient._closures import may_misuse, single_use
from lightning_efficient._gradients import optimized_parameters
from lightning_efficient._private_fsdp import is_dtensor
from lightning_efficient.compression.override import wrap_closures

_ONE_GRADIENT = (
    "but gradient compression would carry parts of each of those gradients into the next. Use "
    "`UpdateCompression` or `compress_updates`. Or hold nothing back with `threshold=0` and "
    "`encoding='bfloat16'`, or 'float32' for LBFGS, which magnifies rounding errors."
)


class RepeatGuard:
    """Refuses an optimizer that takes several gradients for one step, as SAM and LBFGS do."""

    def __init__(self) -> None:
        self._handles: dict[Optimizer, RemovableHandle] = {}
        self._stepped: set[Optimizer] = set()

    def watch(self, optimizer: Optimizer) -> None:
        """Count its calls of its closure, unless it is known to make one."""
        is_new = optimizer not in self._handles
        if is_new and may_misuse(optimizer) and _private.takes_step_hooks(optimizer):
            self._handles[optimizer] = wrap_closures(optimizer, self._counted)

    def remove(self) -> None:
        """Leave the optimizers as they were."""
        self._stepped.clear()
        while self._handles:
            self._handles.popitem()[1].remove()

    def _counted(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        is_first = optimizer not in self._stepped
        self._stepped.add(optimizer)
        return single_use(optimizer, closure, _ONE_GRADIENT, first_step=is_first, only_counts=True)


class DiscardGuard:
    """For loops that step by hand: the hook trusts that a step will follow each backward pass.

    Dropping that gradient also drops what it released from the residual, and leaves behind what it
    added, for a later step to apply.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(optimizers)
        # For each optimizer that owes a step, a hook that sees its next backward pass begin.
        self._unstepped: dict[Optimizer, RemovableHandle] = {}
        self._has_warned = False
        self._handles = [
            optimizer.register_step_post_hook(lambda *_, own=optimizer: self.stepped(own))
            for optimizer in optimizers
            if _private.takes_step_hooks(optimizer)
        ]

    def stepped(self, optimizer: Optimizer) -> None:
        """Note that ``optimizer`` has applied its gradients, or has been told to."""
        if (handle := self._unstepped.pop(optimizer, None)) is not None:
            handle.remove()

    def reduced(self, is_reached: Callable[[Tensor], bool]) -> None:
        """Note a backward pass that held back part of the gradients that it reached."""
        for optimizer in filter(_private.takes_step_hooks, self._optimizers):
            trained = (each for each in optimized_parameters(optimizer) if each.requires_grad)
            if (parameter := next(filter(is_reached, trained), None)) is None:
                continue
            if optimizer in self._unstepped:
                hold_back = (
                    "after `set_requires_all_reduce(False)`"
                    if is_dtensor(parameter)
                    else "under `no_sync()` or `optimizer.toggle_model(sync_grad=False)`"
                )
                self._warn_once(
                    "Several backward passes were reduced for one step. That multiplies the "
                    "traffic, and if a later one overflows, gradient compression cannot take back "
                    "the earlier ones. Use `lightning_efficient.accumulate`, or run all but the "
                    f"last {hold_back}."
                )
            else:
                self._watch(optimizer, parameter)

    def forget(self) -> None:
        """Expect no step, as after an overflow."""
        for optimizer in list(self._unstepped):
            self.stepped(optimizer)

    def remove(self) -> None:
        """Leave the optimizers and the parameters as they were."""
        self.forget()
        while self._handles:
            self._handles.pop().remove()

    def _watch(self, optimizer: Optimizer, parameter: Tensor) -> None:
        # Autograd never sees a sharded parameter, and FSDP2 calls its hooks once it has a gradient.
        is_sharded = is_dtensor(parameter)
        reduced = weakref.ref(parameter.grad) if is_sharded else None

        def check_if_cleared(_: Tensor) -> None:
            if parameter.grad is not None and (reduced is None or parameter.grad is reduced()):
                return
            self.stepped(optimizer)
            if len(self._optimizers) > 1:  # as when a generator's loss reaches the discriminator
                raise RuntimeError(
                    f"The gradients of optimizer {self._optimizers.index(optimizer)} were cleared "
                    "without a step. Gradient compression has kept part of them and would apply "
                    "it later. Keep each backward pass to the parameters that it trains: before "
                    "its forward pass, call `self.toggle_optimizer(optimizer)`, or "
                    "`requires_grad_(False)` on the others."
                )
            self._warn_once(
                "Gradients were cleared without a step. Gradient compression has kept part of "
                "them and will apply it later. To leave a batch out, skip its backward pass."
            )

        register: Callable[[Callable[[Tensor], None]], RemovableHandle] = (
            parameter.register_post_accumulate_grad_hook if is_sharded else parameter.register_hook
        )
        self._unstepped[optimizer] = register(check_if_cleared)

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=2)
