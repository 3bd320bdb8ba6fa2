"""Under hybrid sharding: this rank's shards, and a hook in place of the replicas' all-reduce."""

import operator
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_efficient._compat import fsdp
from lightning_efficient._compat.fsdp import local
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import context_of, unwrap
from lightning_efficient._shared.sharding import Sharding, refuse_part, separate_replicas
from lightning_efficient.compression.gradients.compressor import AroundCommit, Compressor
from lightning_efficient.compression.gradients.outcomes import CleanStep, Overflow
from lightning_efficient.compression.gradients.residuals import KINDS, Bucket
from lightning_efficient.compression.handle import NO_REPLICAS
from lightning_efficient.compression.parameters import as_real


def hybrid_sharding(model: nn.Module, group: dist.ProcessGroup | None) -> Sharding | None:
    """The model's sharding, if it has one. Refuses one whose replicas cannot be taken over."""
    if (sharding := context_of(model).look_for_sharding("Gradient compression")) is None:
        return None
    module, ddp = unwrap(model)
    if ddp is not None:
        raise ValueError(
            "Gradient compression does not support DDP around a sharded model. Give `fully_shard` "
            "a (replicate, shard) mesh instead."
        )
    if sharding.replicate_group is None:
        raise ValueError(f"CompressionState {NO_REPLICAS} `compress_gradients` allows either.")
    refuse_part(module, "Gradient compression")
    if group not in (None, sharding.replicate_group):
        raise ValueError(
            "A sharded model's mesh says who its replicas are. Remove `process_group`."
        )
    if fsdp.has_separate_replicas(module):
        raise ValueError(
            "This model's gradients are compressed already. Call `compress_gradients` once, or "
            "`detach()` on the state that it returned before."
        )
    return sharding


class ReplicaHook:
    """Calls ``reduce`` after each backward pass in which FSDP2 would have averaged the replicas.

    By then ``.grad`` holds one replica's mean. It is the end of the pass, because FSDP2 reduces a
    module once for each of its calls, and nothing tells which is the last.

    Args:
        used: Where the parameters that got a gradient are noted, by name.
        reduce: Takes those, and whether it may compress them.
        before_adding: Takes parameters just before FSDP2 adds to their gradients.

    Attributes:
        ends_window: While it returns False, the reduction is put off.
    """

    def __init__(
        self,
        module: nn.Module,
        used: dict[str, Tensor],
        reduce: Callable[[dict[str, Tensor], bool], None],
        before_adding: Callable[[list[Tensor]], None],
    ) -> None:
        self.ends_window: Callable[[], bool] = lambda: True
        self._used, self._is_put_off = used, False
        self._reduce, self._groups = reduce, fsdp.parameter_groups(module)
        self._parameters, self._has_ended = self._current_parameters(), False
        self._undo, patches = ExitStack(), Patches()
        self._undo.enter_context(separate_replicas(module))
        self._mesh_infos = [getattr(group, fsdp.MESH_INFO) for group in self._groups]
        self._undo.callback(patches.restore)
        for state in fsdp.states(module):
            patches.wrap(state, fsdp.END_OF_BACKWARD, self._end_root)
        for group in self._groups:
            announce = partial(before_adding, fsdp.parameters_of(group))
            patches.wrap(group, "post_backward", partial(_after, announce))

    def catch_up(self) -> None:
        """Average what was put off. A scaler may have unscaled it, so it enters no residual."""
        if self._is_put_off:
            self._is_put_off = False
            self._reduce(self._used, False)

    def remove(self) -> None:
        """Give FSDP2 its all-reduce back."""
        self._undo.close()

    def _current_parameters(self) -> list[Tensor]:
        return [each for group in self._groups for each in fsdp.parameters_of(group)]

    def _end_root(self, original: Callable[[], None]) -> None:
        original()
        self._has_ended = True
        fsdp.after_backward(self._end_pass)  # a model may have several roots, which end in turn

    def _end_pass(self) -> None:
        has_ended, self._has_ended = self._has_ended, False
        # Whoever separates the replicas once more, as `accumulate` does, puts the average off.
        if has_ended and any(
            fsdp.reduces_over_replicas(group) and getattr(group, fsdp.MESH_INFO) is ours
            for group, ours in zip(self._groups, self._mesh_infos, strict=True)
        ):
            if any(map(operator.is_not, self._parameters, self._current_parameters())):
                raise RuntimeError(
                    "The model's parameters were replaced after gradient compression began, as by "
                    "`load_state_dict(assign=True)`, so their gradients would not be averaged over "
                    "the replicas. Replace them before you call `compress_gradients`."
                )
            for group in self._groups:
                fsdp.wait_for_reduction(group)
            if self._used:
                self._is_put_off = not self.ends_window()
                if not self._is_put_off:
                    self._reduce(self._used, True)


def _after(first: Callable[[], None], original: Callable[..., Any], *args: Any) -> Any:
    first()
    return original(*args)


class ShardedGradients:
    """Replaces this rank's shards of ``.grad`` with their mean over the replicas, in place."""

    def __init__(
        self,
        compressor: Compressor,
        parameters: Mapping[str, Tensor],
        stand_ins: Mapping[str, Tensor],
        around_commit: AroundCommit,
    ) -> None:
        self._around_commit = around_commit
        self._compressor, self._peers = compressor, compressor.peers
        self._parameters, self._stand_ins = parameters, stand_ins

    @torch.no_grad()
    def reduce(
        self, used: dict[str, Tensor], scale: Tensor | float | None
    ) -> tuple[CleanStep | Overflow, int] | None:
        """The outcome and what FSDP2 would have sent, or None if no replica has a gradient.

        Args:
            used: This replica's parameters with a gradient. It becomes those of any replica.
            scale: The loss scale, or None to hold nothing back.
        """
        with self._peers.stopwatch.working():
            if not (names := self._used_by_any_replica(used)):
                return None
            used.clear()
            used |= {name: self._parameters[name] for name in names}
            outcome = self._average(names) if scale is None else self._compress(names, scale)
        return outcome, sum(self._peers.dense_bytes(self._stand_ins[name]) for name in names)

    def _used_by_any_replica(self, used: Collection[str]) -> list[str]:
        """Those that this replica did not use get a gradient of zeros."""
        parameters = self._parameters.items()
        own = [name in used and parameter.grad is not None for name, parameter in parameters]
        flags = self._peers.any(own).tolist()
        names = [name for name, flag in zip(self._parameters, flags, strict=True) if flag]
        for parameter in map(self._parameters.__getitem__, names):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return names

    def _average(self, used: Collection[str]) -> CleanStep | Overflow:
        self._compressor.begin()
        buffers, peers = [self._buffer(name) for name in used], self._peers
        for work in [peers.start_mean(each) for each in buffers]:
            peers.wait(work)
        own = [each.isfinite().all().to(peers.device) for each in buffers]
        is_finite = peers.replica.table(torch.stack(own).tolist()).all(axis=0)
        for buffer in () if is_finite.all() else buffers:
            buffer.fill_(torch.nan)
        return self._compressor.finish(bool(is_finite.all()))

    def _compress(self, used: Collection[str], scale: Tensor | float) -> CleanStep | Overflow:
        """Parameters that were used earlier keep their place, so that no residual has to move."""
        residuals, used = self._compressor.residuals, set(used)
        if not used <= (held := residuals.names()):
            residuals.park()
        buckets: dict[torch.dtype, list[Bucket]] = {}
        for name, stand_in in self._stand_ins.items():
            if name in used or name in held:
                buffer = self._buffer(name) if name in used else stand_in.new_zeros(stand_in.shape)
                buckets.setdefault(stand_in.dtype, []).append(Bucket(buffer, [stand_in]))
        self._compressor.begin(scale, None if held <= used else used)
        try:
            for alike in buckets.values():
                self._compressor.add(alike)
            return self._compressor.finish(around_commit=self._around_commit)
        finally:
            residuals.let_go_of_gradients()  # or `zero_grad` would free nothing

    def _buffer(self, name: str) -> Tensor:
        parameter = self._parameters[name]
        assert parameter.grad is not None
        if not (shard := fsdp.local(parameter.grad)).numel():
            return shard.new_zeros(1)
        if not shard.is_contiguous():  # FSDP2 adds to whatever gradient it finds
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
            shard = fsdp.local(parameter.grad)
        return shard.view(-1)


class LocalShards:
    """Shows the compressor a model that consists of this rank's shards.

    An empty shard counts as one entry whose gradient is always zero. So all ranks of a shard group
    compress the same parameters, and meet in the same collectives.

    Attributes:
        stand_ins: For each parameter, a tensor without memory of its own in its shard's shape.
    """

    has_whole = False  # which would undo the saving of sharding

    def __init__(self, sharding: Sharding, parameters: Mapping[str, Tensor]) -> None:
        self._sharding, self._parameters = sharding, parameters
        self.stand_ins: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            shard = local(parameter)
            stand_in = shard.new_zeros(()).expand(shard.shape if shard.numel() else (1,))
            self.stand_ins[name] = stand_in.requires_grad_(parameter.requires_grad)

    def unpadded(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Turn values in the shapes of the stand-ins into values in the shapes of the shards."""
        shards = {name: as_real(local(self._parameters[name])) for name in values}
        return {
            name: each if shards[name].numel() else each.new_empty(shards[name].shape)
            for name, each in values.items()
        }

    def joined(self, state: Mapping[str, Any], *, synchronize: bool) -> dict[str, Any]:
        """A compressor's state with whole tensors. Alone, the other shards count as zero."""
        join = self._sharding.whole if synchronize else self._among_zeros
        return dict(state) | {
            kind: {
                name: join(shard, self._parameters[name])
                for name, shard in self.unpadded(state[kind]).items()
            }
            for kind in KINDS
        }

    def own_part(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The opposite of ``joined``. It holds on to none of the whole tensors."""
        return dict(state) | {
            kind: {name: self._padded_shard(name, whole) for name, whole in state[kind].items()}
            for kind in KINDS
        }

    def _among_zeros(self, shard: Tensor, parameter: Tensor) -> Tensor:
        whole = shard.new_zeros(parameter.shape + shard.shape[parameter.ndim :])
        self._sharding.shard_of(whole, parameter).copy_(shard)
        return whole

    def _padded_shard(self, name: str, whole: Tensor) -> Tensor:
        shard = self._sharding.shard_of(whole, self._parameters[name])
        if shard.numel():
            return shard.clone(memory_format=torch.contiguous_format)
        return shard.new_zeros(as_real(self.stand_ins[name]).shape)
