"""What the pieces that train one model share, and how they find it behind the model's wrappers."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.requirements import Feature, require
from lightning_efficient._shared.peers import Peers, world_group
from lightning_efficient._shared.sharding import Sharding, find_sharding


class Scaler(Protocol):
    """A ``LossScaler`` or a ``GradScaler``."""

    def get_scale(self) -> float:
        """The factor on the loss in the next backward pass."""


PartWatcher: TypeAlias = Callable[[bool], AbstractContextManager[None]]
"""Surrounds what a module computes for one part. True is for its forward pass with a graph."""


class StartOver(BaseException):
    """Ends an attempt at a split batch. It is no ``Exception``, which the step might catch."""


class SplitsBatches(Protocol):
    """Whatever runs each batch in parts, so that a memory budget is planned for one part."""

    @property
    def is_automatic(self) -> bool:
        """Whether the size is open to choice, and so heeds ``StepContext.planned_part_size``."""

    @property
    def size(self) -> int | None:
        """The most samples that it puts in a part of its own accord. None is no limit."""

    @property
    def cuts_inside(self) -> bool:
        """Whether the step sees each batch whole, and only its modules run in parts."""

    @property
    def obstacle(self) -> str | None:
        """Why no split of the step's batches is exact, if that is known."""

    def examine(self, step: Callable[[Any], Any], batch: Any) -> None:
        """Find out those two, if it has yet to. It changes nothing else."""

    def rule_out(self, obstacle: str) -> None:
        """Hear of such a reason from elsewhere."""

    def can_start_over(self) -> bool:
        """Whether the batch that is running now would begin again after ``StartOver``."""

    def can_cut(self, batch: Any) -> bool:
        """False for a batch that can only run whole."""

    def count(self, batch: Any) -> int:
        """The samples in a batch."""

    def parts(self, batch: Any, size: int) -> Sequence[Any]:
        """The batch in parts of at most ``size`` samples. It changes nothing."""

    def rehearsing_inside(
        self, batch: Any, size: int, watcher: PartWatcher
    ) -> AbstractContextManager[None]:
        """Surrounds a rehearsal of the whole batch, whose modules each run one part for all."""


class LocalSteps(Protocol):
    """Whatever lets each rank step alone, between exchanges of its own."""

    @property
    def machine(self) -> dist.ProcessGroup | None:
        """The ranks that DDP still averages, if it does."""

    def count_skip(self, optimizer: Optimizer) -> None:
        """Hear of a step that never reached the optimizer."""

    def fail_together(self, reason: str) -> None:
        """Raise ``LossScaleError`` on all ranks, as soon as they can be told."""


class Footprint(NamedTuple):
    """The bytes that a piece needs on the training device.

    Attributes:
        lasting: What it holds from step to step, once training is under way.
        existing: How much of that it has allocated already.
        in_forward: The most that it adds for a while, during a forward pass.
        in_backward: The same, during a backward pass.
        in_step: The same, between the last backward pass and the end of the optimizer's step.
        at_start: What it adds to all of these until it has seen two steps, and no longer.
    """

    lasting: int = 0
    existing: int = 0
    in_forward: int = 0
    in_backward: int = 0
    in_step: int = 0
    at_start: int = 0


class StepContext:
    """The data-parallel group, the loss scale, where an overflow began, and who needs memory.

    The group is that of the wrapper through which a piece was given the model. All else is shared
    by the contexts of one module.

    Attributes:
        overflow_sources: The parameters that went non-finite in the latest backward pass, if a
            communication hook has since spread that to the others.
        dropped_batch: A forward pass since the last step had no backward pass, often because its
            loss was not finite. No gradient then shows what it did to the buffers.
        planned_part_size: The most samples in a part of the coming batch, if a memory budget has
            chosen that for an automatic ``splitter``. It may differ between ranks and batches.
        forward_context: Surrounds a forward pass that is repeated during the backward pass.
        set_aside: Each parameter whose gradient a window has moved out of ``.grad`` until its last
            backward pass, with that gradient and its loss scale.
        sharding: How FSDP2 has spread the model, as ``look_for_sharding`` last found it.
    """

    __slots__ = ("__dict__", "_model")  # keeps the model out of the shared attributes

    overflow_sources: Sequence[str] = ()
    dropped_batch: bool = False
    planned_part_size: int | None = None
    forward_context: Callable[[], AbstractContextManager[object]] = nullcontext
    set_aside: Sequence[tuple[Tensor, Tensor, float]] = ()
    sharding: Sharding | None = None
    _splitter: weakref.ref[SplitsBatches] | None = None
    _footprints: Mapping[str, weakref.WeakMethod[Callable[[], Footprint]]] = {}
    _local_steps: weakref.ref[LocalSteps] | None = None
    _is_together: bool = False
    _group_without_ddp: dist.ProcessGroup | None = None
    _scaler: weakref.ref[Scaler] | None = None

    def __init__(self, model: nn.Module, shared: dict[str, Any]) -> None:
        self._model, self.__dict__ = model, shared

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks that average their gradients, or None if each takes its steps alone."""
        if (local := self.local_steps) is not None and not self._is_together:
            return local.machine if self.sharding is None else self.sharding.shard_group
        if self.sharding is not None or (local is not None and local.machine is not None):
            return world_group()
        ddp = unwrap(self._model).ddp
        return self._group_without_ddp if ddp is None else ddp.process_group

    @group.setter
    def group(self, group: dist.ProcessGroup | None) -> None:
        """Name the ranks where no DDP wrapper shows them, as under a custom strategy."""
        self._group_without_ddp = group

    def peers(self, device: torch.device) -> Peers:
        """The ranks of the group, for collectives on ``device``."""
        return Peers(self.group, device)

    def require(self, feature: Feature) -> None:
        """Each core calls this first. It refuses a torch that lacks one of the feature's names."""
        require(feature, *unwrap(self._model))

    def look_for_sharding(self, piece: str) -> Sharding | None:
        """Each piece calls this as it starts. It refuses, in ``piece``'s name, what cannot work."""
        self.require("Support for FSDP2")
        self.sharding = find_sharding(unwrap(self._model).module, piece)
        return self.sharding

    def refuse_join(self, piece: str) -> None:
        """A rank that runs out of inputs under ``ddp.join()`` would miss a piece's collectives."""
        if (ddp := unwrap(self._model).ddp) is not None and torch_wrappers.is_joining(ddp):
            raise ValueError(
                f"{piece} cannot run under `ddp.join()`: a rank that has run out of inputs stands "
                "in for DDP's collectives only, and the others would wait for it. Remove `join`, "
                "and give all ranks the same number of steps, as DistributedSampler does."
            )

    @property
    def world_size(self) -> int:
        """The number of ranks in the group."""
        return 1 if (group := self.group) is None else group.size()

    @property
    def local_steps(self) -> LocalSteps | None:
        """Whatever keeps the ranks' steps apart. Held weakly, because it refers to the model."""
        return None if self._local_steps is None else self._local_steps()

    @local_steps.setter
    def local_steps(self, owner: LocalSteps | None) -> None:
        self._local_steps = None if owner is None else weakref.ref(owner)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Show the group even if steps are local, for what concerns all ranks, such as a save."""
        earlier, self._is_together = self._is_together, True
        try:
            yield
        finally:
            self._is_together = earlier

    @property
    def scaler(self) -> Scaler | None:
        """Whatever scales the loss. Held weakly, because it may refer to the model."""
        return None if self._scaler is None else self._scaler()

    @scaler.setter
    def scaler(self, scaler: Scaler | None) -> None:
        self._scaler = None if scaler is None else weakref.ref(scaler)

    @property
    def splitter(self) -> SplitsBatches | None:
        """Whatever splits the batches. Held weakly too."""
        return None if self._splitter is None else self._splitter()

    @splitter.setter
    def splitter(self, splitter: SplitsBatches | None) -> None:
        self._splitter = None if splitter is None else weakref.ref(splitter)

    def declare_memory(self, name: str, footprint: Callable[[], Footprint] | None) -> None:
        """Have a memory budget allow for a piece, under the name that its plan shows.

        ``footprint`` is a bound method, which is held weakly and asked whenever a plan is made.
        None withdraws the name.
        """
        others = {other: each for other, each in self._footprints.items() if other != name}
        self._footprints = others | ({name: weakref.WeakMethod(footprint)} if footprint else {})

    def footprints(self) -> dict[str, Footprint]:
        """What the pieces have declared."""
        methods = {name: reference() for name, reference in self._footprints.items()}
        return {name: method() for name, method in methods.items() if method is not None}

    def loss_scale(self) -> float:
        """The factor by which a backward pass multiplies gradients now."""
        return 1.0 if (scaler := self.scaler) is None else float(scaler.get_scale())

    def gradient_scale(self) -> float:
        """The factor on ``.grad`` inside a window. A ``GradScaler`` never unscales there."""
        scale = getattr(self.scaler, "gradient_scale", None)
        return self.loss_scale() if scale is None else float(scale)

    def held_scale(self) -> float:
        """The factor on the gradients that FSDP2 has yet to reduce."""
        scale = getattr(self.scaler, "held_scale", None)
        return self.loss_scale() if scale is None else float(scale)


class Unwrapped(NamedTuple):
    """The user's own module, and the DDP wrapper that reduces its gradients, if there is one."""

    module: nn.Module
    ddp: DistributedDataParallel | None


def unwrap(model: nn.Module) -> Unwrapped:
    """Look inside Fabric's, DDP's and the compiler's wrappers, and around a LightningModule."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, got {model!r}.")
    ddp = None
    model = torch_wrappers.model_of_trainer(model)
    while True:
        if isinstance(model, DistributedDataParallel):
            ddp, model = model, model.module
        elif (inner := torch_wrappers.wrapped_module(model)) is not None:
            model = inner
        else:
            return Unwrapped(model, ddp)


# Beside the models rather than in them, so that copying or pickling a model is unaffected.
_SHARED: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def context_of(model: nn.Module) -> StepContext:
    """The context of ``model``, which may be inside any of its wrappers."""
    return StepContext(model, _SHARED.setdefault(unwrap(model).module, {}))
