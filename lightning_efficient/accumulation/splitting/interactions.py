"""Noticing that a batch's samples interact, so that its parts cannot add up to the whole."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._shared.context import context_of
from lightning_efficient.accumulation.graph import scalar_nodes

# With fewer, ordinary labels would too often count from 0 by chance.
_LEAST_CONTRASTED = 4

Result = TypeVar("Result")


class Interactions:
    """Warns once of each kind.

    Args:
        parts_may_differ: Ranks choose their own number of parts, so a collective is an error.
    """

    def __init__(self, module: nn.Module, *, parts_may_differ: bool) -> None:
        self._module, self._context = module, context_of(module)
        self._parts_may_differ = parts_may_differ
        self._settled: set[str] = set()

    def check_modules(self) -> None:
        """Look for BatchNorm that uses the statistics of what it is given."""
        for name, module in () if "modules" in self._settled else self._module.named_modules():
            if torch_wrappers.is_batch_norm(module) and (
                module.training or module.running_mean is None
            ):
                self._warn(
                    "modules",
                    f"`{name}` is a {type(module).__name__}, which normalises each part of a split "
                    "batch alone, so the gradient is not that of the whole batch. To make it so, "
                    "keep that layer in eval mode, or use GroupNorm or LayerNorm.",
                )

    def check_loss(self, loss: Tensor, samples: int) -> None:
        """Look, in one part's loss, for a cross-entropy whose classes are the samples."""
        if "loss" in self._settled or samples < _LEAST_CONTRASTED:
            return
        for node in (each for each in scalar_nodes(loss) if each.name().startswith("NllLoss")):
            scores, target = torch_ops.saved_by(node, "self"), torch_ops.saved_by(node, "target")
            is_square = scores is not None and scores.shape == (samples, samples)
            if is_square and target.equal(torch.arange(samples, device=target.device)):
                self._warn(
                    "loss",
                    "The loss contrasts each sample with the others, and each part of a split "
                    "batch sees only its own, so the gradient is not that of the whole batch. To "
                    "save memory without that, use ActivationCheckpointing in place of "
                    "`micro_batch_size`.",
                )
        self._settled.add("loss")

    def watching_ranks(self, step: Callable[[], Result]) -> Result:
        """Run a part's forward pass."""
        before = torch_wrappers.collectives_so_far(self._context.group)
        result = step()
        if before == torch_wrappers.collectives_so_far(self._context.group):
            return result
        message = (
            "`training_step` communicates with other ranks, as `all_gather` and SyncBatchNorm do. "
            "That mixes samples, and hangs as soon as ranks run different numbers of parts. Move "
            "it to `on_train_batch_end` or `self.log(sync_dist=True)`, or give `micro_batch_size` "
            "a number and all ranks batches of one size."
        )
        if self._parts_may_differ:
            raise ValueError(message)
        self._warn("ranks", message)
        return result

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._settled:
            self._settled.add(kind)
            warnings.warn(message, stacklevel=2)
