"""A guard for several optimizers against gradients that are computed only to be thrown away."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._gradients import optimized_parameters
from lightning_efficient.compression.state import CompressionState


class DiscardGuard:
    """A generator's loss also gives the discriminator gradients, which ``zero_grad`` then drops.

    It cannot drop the part that waits in a residual, and a later step would apply that part.
    """

    def __init__(self, optimizers: Sequence[Optimizer], state: CompressionState) -> None:
        self._state = state
        self._parameters = {each: optimized_parameters(each) for each in optimizers}
        self._unstepped: dict[Optimizer, list[Tensor]] = {}
        self._steps = state.steps

    def _note_exchange(self) -> None:
        state = self._state
        exchanged, self._steps = state.steps != self._steps, state.steps
        if not exchanged or state.last_step is None or state.last_step.threshold == 0:
            return
        reached = {
            id(state.ledger.parameters[name]) for names in state.last_names for name in names
        }
        for optimizer, parameters in self._parameters.items():
            if touched := [parameter for parameter in parameters if id(parameter) in reached]:
                self._unstepped[optimizer] = touched

    def stepped(self, optimizer: Optimizer) -> None:
        self._note_exchange()
        self._unstepped.pop(optimizer, None)

    def before_backward(self) -> None:
        self._note_exchange()
        for optimizer, parameters in self._unstepped.items():
            if all(parameter.grad is None for parameter in parameters):
                raise RuntimeError(
                    f"The gradients of optimizer {list(self._parameters).index(optimizer)} were "
                    "cleared without a step. GradientCompression has kept part of them and would "
                    "apply it later. Keep each backward pass to the parameters that it trains: "
                    "call `self.toggle_optimizer(optimizer)` before its forward pass."
                )
