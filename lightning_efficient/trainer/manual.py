"""Keeping a Trainer from noticing a rehearsed step of manual optimization."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import unwrap


@contextmanager
def past_the_trainer(trainer: Trainer) -> Iterator[None]:
    """Send backward passes and steps past the plugin, its scaler and all hooks. Hold schedulers.

    ``global_step`` stays too, since optimizers count only while Lightning's loop runs the step.
    """
    module, patches = trainer.lightning_module, Patches()

    def backward(loss: Tensor, _: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module.backward(loss, *args, **kwargs)
        return loss.detach()

    def step(optimizer: Optimizer, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        return optimizer.step(closure)

    try:
        patches.replace(trainer.strategy, "backward", backward)
        patches.replace(trainer.strategy, "optimizer_step", step)
        for config in trainer.lr_scheduler_configs:
            patches.replace(config.scheduler, "step", lambda *args, **kwargs: None)
        if (ddp := unwrap(module).ddp) is not None:  # as inside its forward pass, under `no_sync`
            patches.replace(DistributedDataParallel, torch_wrappers.RUNNING_DDP, ddp)
            patches.replace(ddp, "require_backward_grad_sync", False)
        yield
    finally:
        patches.restore()
