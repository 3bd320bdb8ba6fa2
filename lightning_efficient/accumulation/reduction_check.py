"""DDP's part in a window of ``accumulate``, whose loss function calls the wrapper itself."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import unwrap
from lightning_efficient._shared.peers import world_group


class ReductionCheck:
    """Raises if the gradients are reduced otherwise than ``accumulate`` was told."""

    def __init__(self, model: nn.Module, reducer: DistributedDataParallel | None) -> None:
        module, ddp = unwrap(model)
        self._ddp, self._ran_ddp, self._hook = reducer, False, None
        # A `training_step` runs inside DDP's forward pass, and `manual_backward` asks it to reduce.
        self._in_training_step = ddp is not None and torch_wrappers.running_ddp() is ddp
        if ddp is not None:
            self._hook = ddp.register_forward_pre_hook(self._note_ddp)
        elif world_group() is not None:
            self._refuse_running_ddp()
            if any(isinstance(each, DistributedDataParallel) for each in module.modules()):
                _refuse_hidden_ddp()
            self._hook = module.register_forward_pre_hook(self._refuse_running_ddp)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    @contextmanager
    def around_parts(self) -> Iterator[None]:
        """Surrounds the parts of a batch, in which DDP must send nothing."""
        with nullcontext() if self._ddp is None else self._ddp.no_sync():
            self.expect(None)  # it shares buffers and rebuilds buckets in a step's first pass
            yield

    def expect(self, loss: Tensor | None) -> None:
        """Let DDP take a loss for the result of its forward pass."""
        if self._ddp is not None and not self._in_training_step:
            torch_wrappers.pass_through(self._ddp, loss)

    @contextmanager
    def around_backward(self) -> Iterator[None]:
        """Surrounds each backward pass."""
        ddp, ran_ddp, self._ran_ddp = self._ddp, self._ran_ddp, False
        if ddp is not None and not (ran_ddp or self._in_training_step):
            raise ValueError(
                "`loss_fn` did not call the DDP or Fabric wrapper that `accumulate` was given, so "
                "the gradients would not be reduced. Call the wrapper, not the module inside it."
            )
        if ddp is None or not (self._in_training_step and ddp.require_backward_grad_sync):
            yield
            return
        patches = Patches()
        patches.replace(ddp, "require_forward_param_sync", False)
        try:
            yield
        finally:  # `manual_backward` sets it again, and then it must stay
            if not (has_reduced := ddp.require_forward_param_sync):
                patches.restore()
        if not has_reduced:
            raise ValueError(
                "`backward` did not reduce the gradients. In a `training_step` it must call "
                "`self.manual_backward`. Leave `backward` out or, with a LossScaler, pass "
                "`backward=lambda loss: self.manual_backward(scaler.scale(loss))`."
            )

    def _note_ddp(self, *_: object) -> None:
        self._ran_ddp = True

    def _refuse_running_ddp(self, *_: object) -> None:
        if torch_wrappers.running_ddp() is not None:
            _refuse_hidden_ddp()


def _refuse_hidden_ddp() -> NoReturn:
    raise ValueError(
        "DistributedDataParallel runs this model, but `accumulate` was not given that wrapper, and "
        "so cannot weigh the ranks. Pass the DDP or Fabric wrapper as `model` or, in a "
        "`training_step`, the LightningModule."
    )
