"""When FSDP2 reduces a window's gradients: inside each shard group, and between replicas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from lightning_efficient._compat import fsdp, torch_ops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.gradients import accelerator_of, gradient_values
from lightning_efficient._shared.peers import Peers, world_group
from lightning_efficient._shared.sharding import named_parameters

ReduceScatter: TypeAlias = Literal["micro_batch", "window"]

_BUCKET_BYTES = 25 * 2**20


class ShardedReduction:
    """Sets FSDP2 up for each backward pass, and leaves its settings as they were in between.

    Until a window's last pass, ``.grad`` is one replica's. ``set_requires_all_reduce(False)`` alone
    would keep a flat buffer instead, to which FSDP2 adds whichever parameters the next pass used.
    """

    def __init__(self, module: nn.Module, reduce_scatter: ReduceScatter) -> None:
        self._module, self._context = module, context_of(module)
        self._is_eager = reduce_scatter == "micro_batch"
        self._replicas_differ = False

    @contextmanager
    def around(self, loss: Tensor, *, is_last: bool, is_idle: bool) -> Iterator[None]:
        """Surrounds a backward pass from this loss, which reaches no parameter if it is idle."""
        # Whatever has separated the replicas also brings them together.
        must_average = is_last and self._replicas_differ
        must_average = must_average and not fsdp.has_separate_replicas(self._module)
        with ExitStack() as stack:
            stack.enter_context(self._flags(scatter=is_last or self._is_eager, across=is_last))
            apart = stack.enter_context(ExitStack())
            if must_average or not is_last:
                apart.enter_context(self._inside_shard_groups())

            def average() -> None:
                apart.close()  # for any further pass that a custom `backward` runs
                self._average_replicas()

            def begin(_: Tensor) -> None:
                hook.remove()
                if is_idle or not self._is_eager:  # compression, too, waits for that end
                    fsdp.end_backward(self._module, only_holding=not is_idle)
                if must_average:  # twice, to follow the callbacks that FSDP2 has yet to queue
                    fsdp.after_backward(partial(fsdp.after_backward, average))

            if is_last and loss.requires_grad:
                hook = stack.enter_context(loss.register_hook(begin))
            yield
        if is_last or not is_idle:
            self._replicas_differ = self._is_eager and not is_last

    def complete(self) -> None:
        """Between passes, bring the group's mean of all gradients so far into ``.grad``."""
        if not self._is_eager:
            with (
                self._scaled_by(self._context.held_scale()),
                self._flags(scatter=True, across=False),
                self._inside_shard_groups(),
            ):
                fsdp.end_backward(self._module, only_holding=True)
        if self._context.group is world_group():  # or replicas take steps apart
            with self._scaled_by(1):  # those that have done so each have their own loss scale
                self._average_replicas()
        self._replicas_differ = False

    def discard(self) -> None:
        """Free what FSDP2 holds of an abandoned window. No ``zero_grad`` reaches that."""
        fsdp.drop_held_gradients(self._module)
        self._replicas_differ = False

    def held_bytes(self) -> int:
        """What a window of several passes keeps beside the shards of ``.grad``."""
        return 0 if self._is_eager else fsdp.whole_gradient_bytes(self._module)

    def _parameters(self) -> list[Tensor]:
        named = named_parameters(self._module)
        return [each for each in named.values() if fsdp.is_dtensor(each)]

    @contextmanager
    def _scaled_by(self, scale: float) -> Iterator[None]:
        ratio = scale / self._context.gradient_scale()
        torch_ops.multiply_all(gradient_values(self._parameters()), ratio)
        yield
        torch_ops.multiply_all(gradient_values(self._parameters()), 1 / ratio)

    @contextmanager
    def _flags(self, *, scatter: bool, across: bool) -> Iterator[None]:
        patches = Patches()
        for group in fsdp.parameter_groups(self._module):
            patches.replace(group, fsdp.REDUCES, scatter or not fsdp.has_been_gathered(group))
            patches.replace(group, fsdp.ALL_REDUCES, across)
            if scatter and not self._is_eager:
                patches.wrap(group, fsdp.REDUCE, partial(_reduce_in_one_dtype, group))
        try:
            yield
        finally:
            patches.restore()
        self._wait()  # because a new divisor may multiply the gradients next

    def _wait(self) -> None:
        for group in fsdp.parameter_groups(self._module):
            fsdp.wait_for_reduction(group)

    @contextmanager
    def _inside_shard_groups(self) -> Iterator[None]:
        patches = Patches()
        for group in fsdp.parameter_groups(self._module):
            patches.replace(group, fsdp.MESH_INFO, fsdp.mesh_info_of_shard_group(group))
        try:
            yield
        finally:
            patches.restore()

    @torch.no_grad()
    def _average_replicas(self) -> None:
        sharding, parameters = self._context.sharding, self._parameters()
        if sharding is None or sharding.replicate_group is None:
            return
        peers = Peers(sharding.replicate_group)
        self._wait()
        held = [parameter.grad is not None for parameter in parameters]
        holders = torch.tensor(held, dtype=torch.int32, device=accelerator_of(parameters))
        for parameter, count in zip(parameters, peers.sum(holders).tolist(), strict=True):
            if count and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for bucket in _buckets(gradient_values(parameters)):
            flat = peers.mean(torch.cat([each.flatten() for each in bucket]))
            pieces = flat.split([each.numel() for each in bucket])
            torch_ops.copy_all(bucket, list(map(Tensor.view_as, pieces, bucket)))


def _reduce_in_one_dtype(group: Any, reduce: Callable[..., None], *args: Any) -> None:
    fsdp.match_held_dtypes(group)
    reduce(*args)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of one dtype, small enough that a copy of one is no burden."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (size + tensor.nbytes > _BUCKET_BYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
