"""The handle that joins outer loops to a model and its optimizers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import Footprint, Scaler, context_of, unwrap
from lightning_efficient._shared.gradients import accelerator_of
from lightning_efficient._shared.hooks import WeakHook
from lightning_efficient._shared.machines import by_machine
from lightning_efficient._shared.optimizers import as_optimizers, innermost
from lightning_efficient._shared.peers import Peers
from lightning_efficient._shared.sharding import reshard, separate_replicas
from lightning_efficient.compression.handle import CompressionHandle, Traffic, find_scaler
from lightning_efficient.compression.parameters import parameters_by_name, reducible
from lightning_efficient.compression.settings import UpdateSettings
from lightning_efficient.compression.step_hooks import refuse_unknown_scaler
from lightning_efficient.compression.updates import agreement, isolation, saving
from lightning_efficient.compression.updates.loops import OuterLoops
from lightning_efficient.compression.updates.rounds import Coordinator
from lightning_efficient.compression.updates.saving import FORMAT_VERSION, check_state

_NAME: Final = "Update compression"


class UpdateHandle(CompressionHandle):
    """Update compression for one model. Unless it says otherwise, call a method on all ranks."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        settings: UpdateSettings,
        *,
        scaler: Scaler | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        given = as_optimizers(optimizer)
        optimizers = [torch_wrappers.wrapped_optimizer(each)[0] for each in given]
        if not optimizers:
            raise TypeError("`optimizer` must be an optimizer or a list of them, got none.")
        context_of(model).require(_NAME)
        self._module = unwrap(model).module
        self._context = context_of(model)
        self._scaler = find_scaler(model, scaler) or torch_wrappers.stock_scaler(given[0])
        sharding = self._context.look_for_sharding(_NAME)
        wrappers = isolation.find_wrappers(model)
        ddp = next((each for each in wrappers if unwrap(each).module is self._module), None)
        self._ignored = list(getattr(ddp, "parameters_to_ignore", ()))
        self._parameters = reducible(parameters_by_name(self._module), ddp)
        self._patches, self._separation = Patches(), ExitStack()
        self._earlier_sent = self._earlier_dense = 0  # the bytes of the run that this one resumes
        self._is_shared, self._is_open = True, False
        self._loaded: dict[str, Any] = {"version": FORMAT_VERSION}

        group = isolation.find_group(model, wrappers, process_group)
        device = accelerator_of(self._parameters.values())
        if group is not None:
            isolation.refuse_conflicts(model, wrappers, optimizers)
        self._sharding = sharding = sharding if group else None
        peers = Peers(group, device, sharding and sharding.shard_group)
        # Only DDP can average a machine's gradients, which keeps its ranks' weights equal.
        self._peers = (peers if ddp is None else by_machine(peers, self._module)).on_side_group()
        holders = self._peers.holders
        kinds = [type(inner).__name__ for each in optimizers for inner in innermost(each)]
        self._coordinator = Coordinator(settings, self._peers, self._parameters.values(), kinds)
        self.timing = self._coordinator.timing
        self._mesh = sharding and sharding.mesh
        self._loops = OuterLoops(self._coordinator, self._parameters, self._on_step, self._mesh)
        if self.is_idle:
            return
        self._equalize(self._module, self._ignored, average=False)
        self._coordinator.buffer_bytes = sum(
            isolation.buffer_bytes(each, holders) for each in wrappers
        )
        self._loops.watch(optimizers)
        self._is_open = True
        self.timing.watch_backward(self._module, self._parameters.values())
        for each in wrappers:
            if self.machine is None:
                isolation.silence(each, self._patches)
            else:
                self._separation.callback(torch_wrappers.regroup, each, each.process_group)
                torch_wrappers.regroup(each, self.machine)
        self._may_be_wrapped_later = not wrappers
        if self._sharding:
            self._separation.enter_context(separate_replicas(self._module))
        if self._scaler is not None:
            self._patches.wrap(self._scaler, "step", self.counting_step)
        self._load_hooks = [  # on each module, since any of them may be loaded alone
            module.register_load_state_dict_pre_hook(WeakHook(self._on_load))
            for module in self._module.modules()
            if [*module.parameters(recurse=False)]
            and not isinstance(module, torch.jit.ScriptModule)
        ]
        self._context.local_steps = self
        self._context.declare_memory(_NAME, self._footprint)

    @property
    def is_idle(self) -> bool:
        """Whether this is a single process or a single replica, where it does nothing."""
        return self._peers.size == 1

    @property
    def machine(self) -> dist.ProcessGroup | None:
        """The ranks of this one's machine, if they train as one replica."""
        return self._peers.replica.group if self._peers.slices > 1 else None

    @property
    def is_shared(self) -> bool:
        return self._is_shared and self._sharding is None

    @property
    def outer_lrs(self) -> list[float]:
        """The outer rate of each optimizer."""
        return [loop.outer_lr for loop in self._loops]

    @property
    def adjusted_settings(self) -> list[str]:
        """Those settings of the optimizers that ``momentum="auto"`` has replaced in a step."""
        return self._loops.adjusted_settings

    @property
    def sent_bytes(self) -> int:
        """What this rank has sent in the whole run, for validation, saves and the link test too."""
        return self._earlier_sent + super().sent_bytes

    @property
    def dense_bytes(self) -> int:
        return self._earlier_dense + sum(loop.dense_bytes for loop in self._loops)

    @property
    def last_step(self) -> Traffic | None:
        """The latest exchange, with its bytes spread over its steps. None before the first."""
        parts = [loop.last_step for loop in self._loops if loop.last_step]
        if not (dense := sum(each.dense_bytes for each in parts)):
            return None
        largest = max(parts, key=lambda each: each.dense_bytes)
        density = sum(each.density * each.dense_bytes for each in parts) / dense
        return Traffic(largest.threshold, density, sum(each.sent_bytes for each in parts), dense)

    def residual_norm(self) -> float:
        """How far this rank's weights were from the shared ones at the latest exchange."""
        arrays = [array for loop in self._loops for array in loop.arrays]
        return math.hypot(*(float(array.residual.norm()) for array in arrays))

    def synchronize(self, *copies: nn.Module) -> None:
        """Give all ranks the same weights and buffers, until the next optimizer step.

        What a rank has yet to send waits, and returns to its weights with that step.

        Args:
            copies: Other modules that must agree, such as an average of the model.
        """
        if self._is_open:
            with torch.inference_mode(False), torch.no_grad():
                for loop in self._loops:
                    before = loop.exchanges
                    with self._peers.stopwatch.working():  # it replaces a step's exchange
                        loop.pause()
                    self._is_shared &= loop.exchanges == before  # another rank may have stepped
                self._equalize(self._module, self._ignored, average=True)
                for each in copies:
                    self._equalize(each, (), average=True)

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Show the weights of the latest exchange, to be read, as by a moving average.

        They are equal on all ranks. This sends nothing, so any rank may call it alone, and copies
        only the weights of a sharded model.
        """
        with ExitStack() as stack:
            self._free_gathered()
            stack.callback(self._free_gathered)
            for loop in self._loops:
                for array in loop.arrays:
                    stack.enter_context(array.showing_shared())
            yield

    def state_dict(
        self, *, synchronize: bool = True, adopted: Sequence[Any] = ()
    ) -> dict[str, Any]:
        """What to save beside the model and the optimizers. It opens on any number of ranks.

        All ranks first adopt the mean of their residuals, and the first rank's optimizers and loss
        scale. That costs about two dense steps, and the run then goes on as a resumed one will.

        Args:
            synchronize: False sends nothing, for a rank that is alone. The state then lacks the
                other ranks' residuals, or all of a sharded model's, and belongs with the weights
                inside ``shared_weights``.
            adopted: More objects with a ``state_dict``, such as schedulers, of which all ranks
                must go on from the first rank's.
        """
        if self.is_idle:
            return self._loaded  # hands on the residual that it resumed with
        if synchronize:
            self.synchronize()
            with self._counting_as_save():
                self._share(adopted)
        share = 1.0 if self._is_shared else 1 / self._peers.size
        states = [loop.state_dict(share) for loop in self._loops]
        if self._sharding and synchronize:
            layout = self._parameters, self._sharding, self._peers.replica
            states = [saving.join_shards(each, *layout) for each in states]
        elif self._sharding:
            states = list(map(saving.without_tensors, states))
        return {
            "version": FORMAT_VERSION,
            "sent_bytes": self._earlier_sent + self._peers.sent_bytes,
            "dense_bytes": self.dense_bytes,
            "optimizers": states,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved state, or refuse a damaged one and change nothing.

        Load the model and the optimizers as usual, at any time before the next step.
        """
        if state_dict.keys() == {"version"}:  # of a single process
            return
        loops = len(state_dict.get("optimizers", ())) if self.is_idle else len(self._loops)
        check_state(state_dict, self._parameters, loops)
        if self.is_idle:
            self._loaded = dict(state_dict)
            return
        with torch.no_grad():
            for loop in self._loops:
                loop.release()
            for loop, saved in zip(self._loops, state_dict["optimizers"], strict=True):
                own, replica = saved, self._peers.replica
                if self._sharding:
                    own = saving.own_shards(saved, self._parameters, self._sharding, replica)
                loop.load_state_dict(own, self._parameters)
        self._free_gathered()
        self._earlier_sent = state_dict["sent_bytes"] - self._peers.sent_bytes
        self._earlier_dense += state_dict["dense_bytes"] - self.dense_bytes
        self._is_shared = True

    def take_over(self, earlier: "UpdateHandle") -> None:
        """Continue from a closed handle, for the weights that are still trained and unchanged."""
        if self._loops.inherit(earlier._loops):
            self._earlier_sent, self._earlier_dense = earlier.sent_bytes, earlier.dense_bytes
            self._is_shared = earlier._is_shared

    def begin(self) -> None:
        """Say that the first weights are in place. Without this, the first step takes them."""
        with torch.no_grad():
            for loop in self._loops:
                loop.adopt()

    def all_ranks_call(self) -> bool:
        # A rank that holds only shards cannot save the model alone.
        return self._sharding is not None or super().all_ranks_call()

    def close(self) -> None:
        """Leave the model with the shared weights, and DDP and the optimizers as they were.

        This sends nothing. Call ``synchronize`` first, or the latest steps are left out.
        """
        if not self._is_open:
            return
        self._is_open = False
        self._loops.unwatch()
        self.timing.remove()
        for hook in self._load_hooks:
            hook.remove()
        self._patches.restore()
        self._separation.close()
        self._free_gathered()
        self._context.local_steps = None
        self._context.declare_memory(_NAME, None)
        with torch.inference_mode(False), torch.no_grad():
            for loop in self._loops:
                loop.show_shared()

    def watch(self, optimizers: Sequence[Optimizer]) -> None:
        if self._is_open:
            self._loops.watch(optimizers)

    def counting_step(
        self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """Call ``step``, and count a step of the optimizer even if it never gets that far."""
        return self._loops.counting_step(step, optimizer, *args, **kwargs)

    def count_skip(self, optimizer: Optimizer) -> None:
        """Count a step that this rank has skipped, so that all ranks exchange on the same step."""
        self.counting_step(lambda _: None, optimizer)

    def fail_together(self, reason: str) -> None:
        """Raise ``LossScaleError`` on all ranks at the next exchange, when they can be told."""
        self._coordinator.fail(reason)

    def _on_step(self, is_first: bool) -> None:
        if is_first and self._scaler is None:
            refuse_unknown_scaler("exchange late on a rank that skips a step", "`compress_updates`")
        if self.machine is not None:
            self._context.refuse_join(_NAME)
        if self._may_be_wrapped_later:
            isolation.refuse_late_wrapper(self._module)
        self._is_shared = self._may_be_wrapped_later = False
        self._free_gathered()

    def _free_gathered(self) -> None:
        """FSDP2 would go on computing with weights that it gathered before their shards changed."""
        if self._sharding:
            reshard(self._module)

    def _on_load(self) -> None:
        for loop in self._loops:
            for array in loop.arrays:
                array.writes.is_loading = True

    def _equalize(self, module: nn.Module, ignored: Sequence[str], *, average: bool) -> None:
        if self._sharding:
            reshard(module)
            agreement.equalize(
                agreement.whole_tensors(module), self._peers.replica, average=average
            )
        tensors = agreement.saved_tensors(module, ignored)
        agreement.equalize(tensors, self._peers.holders, average=average)

    def _share(self, adopted: Sequence[Any]) -> None:
        scaler: Any = self._scaler or self._context.scaler
        holders = self._peers.holders
        if not self._is_shared:  # averaging a second time would round
            own = [tensor for loop in self._loops for tensor in loop.own_tensors()]
            agreement.adopt_mean(own, holders)
            agreement.adopt_states([*self._loops.optimizers, *adopted], holders, self._mesh)
            if self.machine is not None:  # each slice has had its own
                agreement.adopt_states([x.thresholds for x in self._loops], self._peers.replica)
        if scaler is not None:
            agreement.adopt_scaler(scaler, self._module, holders)
        self._is_shared = True

    def _footprint(self) -> Footprint:
        held = sum(loop.nbytes for loop in self._loops)
        sizes = (array.residual.nbytes for loop in self._loops for array in loop.arrays)
        # The tensor operators select with five bytes an entry, and the other kernels with less.
        return Footprint(lasting=held, existing=held, in_step=max(sizes, default=0) * 5 // 4)
