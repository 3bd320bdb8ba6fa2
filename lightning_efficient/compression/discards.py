"""A guard for manual optimization against reduced gradients that are never applied."""

import warnings
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._gradients import optimized_parameters
from lightning_efficient.compression.state import CompressionState


class DiscardGuard:
    """The hook settles its books after each backward pass, trusting that a step will follow.

    Dropping that gradient also drops what it released from the residual, and leaves behind what it
    added, for a later step to apply.
    """

    def __init__(self, optimizers: Sequence[Optimizer], state: CompressionState) -> None:
        self._state = state
        self._parameters = {each: optimized_parameters(each) for each in optimizers}
        self._unstepped: dict[Optimizer, list[Tensor]] = {}
        self._steps = state.steps
        self._has_warned = False

    def stepped(self, optimizer: Optimizer) -> None:
        self._note_exchange()
        self._unstepped.pop(optimizer, None)

    def before_backward(self) -> None:
        self._note_exchange()
        for optimizer, parameters in list(self._unstepped.items()):
            if any(parameter.grad is not None for parameter in parameters):
                continue
            del self._unstepped[optimizer]
            # As when a generator's loss reaches the discriminator, on every step.
            if len(self._parameters) > 1:
                raise RuntimeError(
                    f"The gradients of optimizer {list(self._parameters).index(optimizer)} were "
                    "cleared without a step. GradientCompression has kept part of them and would "
                    "apply it later. Keep each backward pass to the parameters that it trains: "
                    "call `self.toggle_optimizer(optimizer)` before its forward pass."
                )
            self._warn_once(
                "Gradients were cleared without a step. GradientCompression has kept part of them "
                "and will apply it later. To leave a batch out, skip its backward pass."
            )

    def _note_exchange(self) -> None:
        state = self._state
        exchanged, self._steps = state.steps != self._steps, state.steps
        if not exchanged or state.last_step is None or state.last_step.threshold == 0:
            return
        parameters = state.ledger.parameters
        reached = {id(parameters[name]) for names in state.last_names for name in names}
        for optimizer, own in self._parameters.items():
            if touched := [parameter for parameter in own if id(parameter) in reached]:
                if optimizer in self._unstepped:
                    self._warn_once(
                        "Several backward passes were reduced for one step. That multiplies the "
                        "traffic, and if a later one overflows, GradientCompression cannot take "
                        "back the earlier ones. Run all but the last under "
                        "`optimizer.toggle_model(sync_grad=False)`."
                    )
                self._unstepped[optimizer] = touched

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=2)
