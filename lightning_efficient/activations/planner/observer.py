"""What a rehearsal tells whoever watches it."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, UntypedStorage

from lightning_efficient._compat import torch_ops


class Observer(torch_ops.DispatchMode):
    """Sees every operator of a rehearsal, and is told of its backward pass."""

    def note_gradient_read(self) -> None:
        """The forward pass has looked at a parameter's ``.grad``."""

    def note_output(self, tensor: Tensor) -> None:
        """The step has returned this beside its loss."""

    def start_backward(self) -> None:
        """The forward pass has ended."""

    def note_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        """A parameter's gradient is complete, and about to be freed."""

    def note_whole_gradient(self, gradient: Tensor | None) -> None:
        """A gathered weight's gradient is complete, and stays until FSDP2 has reduced it."""

    def note_reduced_gradient(self, parameter: Tensor, shard: Tensor) -> None:
        """A sharded parameter's gradient is complete, and is freed once FSDP2 lets go of it."""

    def note_resize(self, storage: UntypedStorage) -> None:
        """FSDP2 has freed a gathered weight, or made room for it again. No operator shows that."""

    def moving_weights(self) -> AbstractContextManager[None]:
        """A context in which FSDP2 gathers weights or reduces their gradients."""
        return nullcontext()
