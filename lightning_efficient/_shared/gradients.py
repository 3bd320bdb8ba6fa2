"""The gradients of many parameters, dense and sparse, as plain tensors."""

from collections.abc import Iterable
from itertools import filterfalse
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_efficient._compat.fsdp import local
from lightning_efficient._shared.context import StepContext


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all the optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """A real, dense view of each gradient that exists, or of this rank's shard of it."""
    values = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if type(gradient) is not Tensor:
            gradient = local(gradient)
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        if gradient.is_complex():
            gradient = torch.view_as_real(gradient)
        values.append(gradient.detach() if gradient.requires_grad else gradient)
    return values


def accelerator_of(parameters: Iterable[Tensor]) -> torch.device:
    """The first device among the parameters' that is not the CPU, or else the CPU."""
    first = next(filterfalse(attrgetter("is_cpu"), parameters), None)  # no Python for each
    return torch.device("cpu") if first is None else first.device


@torch.no_grad()
def average_over_ranks(
    parameters: list[nn.Parameter], context: StepContext, device: torch.device
) -> None:
    """With dense collectives alone, because NCCL has no others."""
    peers = context.peers(device)
    own = [[p.grad is not None, p.grad is not None and p.grad.is_sparse] for p in parameters]
    layouts = peers.sum(torch.tensor(own, dtype=torch.int32, device=device)).tolist()
    scale = context.gradient_scale()  # which differs on a rank that has run no backward pass
    for parameter, (holders, sparse_holders) in zip(parameters, layouts, strict=True):
        if not holders:
            continue
        gradient = parameter.grad
        dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        share = (dense / (peers.size * scale)).to(device).contiguous()
        dense.copy_(peers.sum(share)).mul_(scale)
        if sparse_holders == holders:
            # The rows that any rank holds, since a sparse optimizer also steps a row of zeros.
            used = torch.zeros(len(parameter), dtype=torch.int32, device=device)
            if gradient is not None:
                used[gradient.coalesce().indices()[0].to(device)] = 1
            rows = peers.sum(used).nonzero().T.to(dense.device)
            dense = torch.sparse_coo_tensor(
                rows, dense[rows[0]], dense.shape, check_invariants=True
            )
        parameter.grad = dense
