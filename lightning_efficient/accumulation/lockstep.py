"""Keeping the ranks of a sharded model in step: each forward and backward pass is a collective."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_efficient._compat import fsdp
from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.sharding import named_parameters, reshard
from lightning_efficient._shared.trees import leaves
from lightning_efficient.accumulation.graph import leaves_of, loss_in
from lightning_efficient.accumulation.handover import loss_through
from lightning_efficient.accumulation.weights import Count
from lightning_efficient.accumulation.window import Window

_WEIGH_IT_ZERO = "Return the loss, and give the batch a weight of 0."


class Pass(NamedTuple):
    """A backward pass on which all ranks have agreed.

    Attributes:
        loss: This rank's own or, if it has none, one of zero that reaches the same parameters as
            the other ranks' do.
        weight: What it counts for.
        guess: The total weight that the window may come to, the same on all ranks.
        has_loss: Whether any rank has one of its own.
    """

    loss: Tensor
    weight: float
    guess: float
    has_loss: bool


class Lockstep:
    """FSDP2 may add up the ranks' gradients after any pass, so all must use one divisor."""

    def __init__(self, module: nn.Module, window: Window, device: torch.device) -> None:
        self._module, self._context = module, context_of(module)
        self._window, self._device = window, device
        self._outermost = _outermost(module, set(fsdp.units(module)))

    def most(self, number: int) -> int:
        """The largest on any rank."""
        return int(max(self._context.gather([number], self._device)[0]))

    def forward(self, step: Callable[[], tuple[Any, Count]], length: int) -> tuple[Any, Pass]:
        """Run a step that returns its output and its count, as one of ``length`` in a window."""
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
        loss = loss_through(returned, self._device) if output is None else loss_in(output)
        if loss is None or loss.numel() != 1:
            raise TypeError(
                "The step must return a tensor of one element, a mapping with it under 'loss', or "
                f"None, got {output!r}."
            )
        returned.clear()
        own = [0.0 if output is None else float(count.value), count.unit, output is not None]
        values, units, losses = self._context.gather(own, self._device)
        # Each rank converts the counts of all, and so they stay in one unit.
        counts = map(Count, values, map(int, units))
        weights = [float(self._window.unit.convert(each)) for each in counts]
        weight = weights[0 if (group := self._context.group) is None else group.rank()]
        if not any(losses):
            loss = torch.zeros((), device=self._device, requires_grad=True)
            reshard(self._module)  # or gathered weights would miss the optimizer's step
        elif not all(losses):
            self._check_reach(loss)
        return output, Pass(loss, weight, length * sum(weights) / len(weights), any(losses))

    @contextmanager
    def backward(
        self, agreed: Pass, loss: Tensor, *, is_last: bool, divided_by: int = 1
    ) -> Iterator[None]:
        """Surrounds the pass, which starts from ``loss``. Before the last, close the window."""
        self._window.bring_back()
        if not is_last:
            self._window.expect(agreed.guess)
        with (
            self._window.weighing(loss, agreed.weight, divided_by),
            self._window.reduction.around(loss, is_last=is_last, is_idle=not agreed.has_loss),
        ):
            yield

    def _check_reach(self, loss: Tensor) -> None:
        """FSDP2 adds up flat buffers, without asking which parameters each rank put in them."""
        sharded = fsdp.sharded_by_gathered(self._module)
        reached = {sharded[each] for each in leaves_of(loss) if each in sharded}
        flags = bytes(each in reached for each in named_parameters(self._module).values())
        (digests,) = self._context.gather([zlib.crc32(flags)], self._device)
        if len(set(digests)) > 1:
            raise ValueError(
                "The step returned None on some ranks, but the others' losses do not train the "
                "same parameters as the sharded model's outputs do, so FSDP2 cannot add up their "
                f"gradients. {_WEIGH_IT_ZERO}"
            )


def _outermost(module: nn.Module, units: set[nn.Module]) -> list[nn.Module]:
    if module in units:
        return [module]
    return [each for child in module.children() for each in _outermost(child, units)]
