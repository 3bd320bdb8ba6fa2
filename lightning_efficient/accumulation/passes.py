"""What a window's forward and backward passes need on one device, under DDP and under FSDP2."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import fsdp
from lightning_efficient._shared.context import context_of, unwrap
from lightning_efficient._shared.graph import leaves_of
from lightning_efficient._shared.sharding import named_parameters, reshard
from lightning_efficient._shared.trees import leaves
from lightning_efficient.accumulation.losses import checked_loss, loss_in
from lightning_efficient.accumulation.stand_ins import loss_through, loss_without_gradients
from lightning_efficient.accumulation.weights.scalars import Scalar
from lightning_efficient.accumulation.weights.weigher import Count
from lightning_efficient.accumulation.window import Window

CountedStep: TypeAlias = Callable[[], tuple[Any, Count]]
"""Runs a forward pass, and returns the step's output and its count."""


class Pass(NamedTuple):
    """A backward pass that has yet to run.

    Attributes:
        loss: This rank's own or, under FSDP2, one of zero that stands in for it.
        weight: What it counts for, in the window's unit.
        guess: The total weight that the window may come to.
        has_loss: Whether this rank has a loss of its own or, under FSDP2, whether any has.
        follows_parts: Under FSDP2, it ends a split batch, whose earlier parts may have had a loss.
    """

    loss: Tensor | None
    weight: Scalar
    guess: Scalar
    has_loss: bool
    follows_parts: bool = False


class Caller(NamedTuple):
    """What the parts of a batch need of a loop whose optimizer and scaler nobody has named.

    Attributes:
        include: Hears of a loss, and lists the tensors that it is the first to reach.
        backward: Runs a backward pass, and returns the factor that it put on the loss.
    """

    include: Callable[[Tensor], list[Tensor]]
    backward: Callable[[Tensor], Tensor]


class Passes:
    """Those of one device. The subclasses add what their ranks need of each other."""

    def __init__(
        self, model: nn.Module, window: Window, device: torch.device, caller: Caller | None = None
    ) -> None:
        self.window, self.device, self._context = window, device, context_of(model)
        self.caller, self.is_filling = caller, False

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Forward passes inside have no weight. Only FSDP2 needs such, to keep ranks in step."""
        self.is_filling = True
        try:
            yield
        finally:
            self.is_filling = False

    def agree_on_number(self, own: int) -> int:
        """How many passes to run, if this rank has ``own``."""
        return own

    def forward(self, step: CountedStep, length: int) -> tuple[Any, Pass]:
        """Run a step, as one of ``length`` in the window."""
        output, count = step()
        weight = 0.0 if output is None else self.window.unit.convert(count)
        if (loss := loss_in(output)) is not None and self.caller is not None:
            self.caller.include(loss)
        return output, Pass(loss, weight, weight * length, output is not None)

    def stand_in(self, coming: Pass, *, is_last: bool) -> Tensor | None:
        """For a rank that leaves its batch out: a loss of zero, if the others need its backward."""
        return None

    def without_reduction(self) -> AbstractContextManager[object]:
        """Surrounds a forward pass whose gradients are to stay on this rank."""
        return nullcontext()

    def backward(
        self, coming: Pass, loss: Tensor, *, is_last: bool, divided_by: int = 1
    ) -> AbstractContextManager[object]:
        """Surrounds the pass, which starts from ``loss``. Before the last, close the window."""
        if not is_last:
            self.window.expect(coming.guess)
        return self.window.weighing(loss, coming.weight, divided_by)


class DDPPasses(Passes):
    """Only the last pass is reduced, so ranks may run different numbers of them."""

    def __init__(self, model: nn.Module, *args: Any) -> None:
        super().__init__(model, *args)
        self._ddp = unwrap(model).ddp

    @property
    def reducer(self) -> DistributedDataParallel | None:
        """The wrapper, unless update compression lets each rank step alone."""
        return None if self._context.group is None else self._ddp

    def stand_in(self, coming: Pass, *, is_last: bool) -> Tensor | None:
        if (ddp := self.reducer) is not None and ddp.static_graph:
            raise ValueError(
                "`training_step` returned None, but with `static_graph=True` DDP needs the same "
                "backward pass on every batch. Remove `static_graph=True`."
            )
        return loss_without_gradients(ddp, self.device) if ddp and is_last else None

    def without_reduction(self) -> AbstractContextManager[object]:
        return nullcontext() if (ddp := self.reducer) is None else ddp.no_sync()

    def backward(
        self, coming: Pass, loss: Tensor, *, is_last: bool, divided_by: int = 1
    ) -> AbstractContextManager[object]:
        if not coming.has_loss:  # a stand-in, whose zeros take no memory as long as they stay whole
            return nullcontext()
        return super().backward(coming, loss, is_last=is_last, divided_by=divided_by)


class ShardedPasses(Passes):
    """Each pass is a collective that may add up the ranks' gradients.

    So all ranks run the same number, with one divisor and one unit.
    """

    def __init__(self, model: nn.Module, *args: Any) -> None:
        super().__init__(model, *args)
        self._module = unwrap(model).module
        self._outermost = _outermost(self._module, set(fsdp.units(self._module)))

    def agree_on_number(self, own: int) -> int:
        return int(max(self._context.peers(self.device).gather([own])[0]))

    def forward(self, step: CountedStep, length: int) -> tuple[Any, Pass]:
        returned: list[Tensor] = []

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def note(_: nn.Module, __: Any, output: Any) -> None:
            returned.extend(x for x in leaves(output) if isinstance(x, Tensor) and x.requires_grad)

        with ExitStack() as hooks:
            for unit in self._outermost:
                hooks.enter_context(unit.register_forward_hook(note))
            output, count = step()
        if output is None and not returned:  # at once: the others may be waiting in theirs
            raise ValueError(
                "The step returned None without a forward pass of the sharded model, in which "
                "FSDP2 waits for every rank. Call the model, with gradients, and then return None."
            )
        loss = loss_through(returned, self.device) if output is None else checked_loss(output)
        returned.clear()
        if self.caller is not None:
            self.caller.include(loss)
        value = 0.0 if output is None or self.is_filling else float(count.value)
        own = [value, count.unit, output is not None]
        peers = self._context.peers(self.device)
        values, units, losses = peers.gather(own)
        # Each rank converts the counts of all, and so they stay in one unit.
        counts = map(Count, values, map(int, units))
        weights = [float(self.window.unit.convert(each)) for each in counts]
        weight = weights[peers.rank]
        if not any(losses):
            loss = torch.zeros((), dtype=torch.float32, device=self.device, requires_grad=True)
            reshard(self._module)  # or gathered weights would miss the optimizer's step
        elif not all(losses):
            self._check_reach(loss)
        return output, Pass(loss, weight, length * sum(weights) / len(weights), any(losses))

    def stand_in(self, coming: Pass, *, is_last: bool) -> Tensor | None:
        return coming.loss if is_last or coming.has_loss or coming.follows_parts else None

    @contextmanager
    def backward(
        self, coming: Pass, loss: Tensor, *, is_last: bool, divided_by: int = 1
    ) -> Iterator[None]:
        with (
            super().backward(coming, loss, is_last=is_last, divided_by=divided_by),
            self.window.reduction.around(loss, is_last=is_last, is_idle=not coming.has_loss),
        ):
            yield

    def _check_reach(self, loss: Tensor) -> None:
        """FSDP2 adds up flat buffers, without asking which parameters each rank put in them."""
        sharded = fsdp.sharded_by_gathered(self._module)
        reached = {sharded[each] for each in leaves_of(loss) if each in sharded}
        flags = bytes(each in reached for each in named_parameters(self._module).values())
        (digests,) = self._context.peers(self.device).gather([zlib.crc32(flags)])
        if len(set(digests)) > 1:
            raise ValueError(
                "The step returned None on some ranks, but the others' losses do not train the "
                "same parameters as the sharded model's outputs do, so FSDP2 cannot add up their "
                "gradients. Return the loss, and give the batch a weight of 0."
            )


def passes_of(
    model: nn.Module, window: Window, device: torch.device, caller: Caller | None = None
) -> Passes:
    """The kind that suits the model's wrapper or its sharding."""
    if context_of(model).sharding is not None:
        return ShardedPasses(model, window, device, caller)
    return (Passes if unwrap(model).ddp is None else DDPPasses)(model, window, device, caller)


def refuse_static_graph(ddp: DistributedDataParallel | None, length: int, piece: str) -> None:
    """Refuse a window of several passes where DDP cannot hold a reduction back."""
    if length > 1 and ddp is not None and ddp.static_graph:
        raise ValueError(
            f"{piece} cannot run with `static_graph=True`: DDP learns the graph from a first "
            "backward pass that it must reduce, and crashes when accumulation holds that back. "
            "Remove `static_graph=True`."
        )


def _outermost(module: nn.Module, units: set[nn.Module]) -> list[nn.Module]:
    if module in units:
        return [module]
    return [each for child in module.children() for each in _outermost(child, units)]
