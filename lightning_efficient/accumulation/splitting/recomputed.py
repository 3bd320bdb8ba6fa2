"""One call of a module in parts: forward without a graph now, and each part again in backward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from lightning_efficient._shared.generators import Autocast, generator_of
from lightning_efficient._shared.rewind import Snapshot
from lightning_efficient.accumulation.long_sums import LongSums
from lightning_efficient.accumulation.splitting.calls import (
    Flat,
    Returned,
    call_with,
    concatenated,
    rows_of,
)
from lightning_efficient.accumulation.splitting.separability import Cut

_SAMPLE = 256  # entries of an output, by which a second run is compared with the first


class Stage(Protocol):
    """What runs the whole step.

    Attributes:
        gradients: Whether a backward pass now adds to ``.grad``, as the step's own does, or returns
            them, as one inside the step must. A rehearsal drops them, and runs one part for all.
    """

    gradients: Literal["added", "returned", "dropped"]

    def in_part(self, *, with_graph: bool = False) -> AbstractContextManager[None]:
        """Surrounds all that a part computes or, ``with_graph``, its second forward pass."""


class CallInParts:
    """It keeps the call's inputs and a snapshot, and none of its activations."""

    def __init__(
        self,
        stage: Stage,
        name: str,
        forward: Callable[..., Any],
        arguments: Flat,
        cut: Cut,
        rows: Sequence[range],
        snapshot: Snapshot,
    ) -> None:
        self._stage, self._name, self._forward, self._arguments = stage, name, forward, arguments
        self._cut, self._rows, self._snapshot = cut, rows, snapshot
        self._autocast = Autocast(snapshot.devices)
        self._generators = list(map(generator_of, snapshot.devices))
        self._states: list[list[Any]] = []  # of those, for each part
        self._lengths: list[list[int]] = []  # of each part's outputs
        self._sample: Tensor | None = None

    def first_pass(
        self, columns: Sequence[Any], *, with_graph: bool
    ) -> tuple[Returned, list[Tensor] | None]:
        """The first part's result, and the whole call's tensors if the parts' fit together."""
        parts: list[Returned] = []
        for rows in self._rows[: 1 if self._stage.gradients == "dropped" else None]:
            self._states.append([each.get() for each in self._generators])
            with self._stage.in_part(), torch.set_grad_enabled(with_graph):
                part = call_with(self._forward, self._arguments, self._inputs(columns, rows))
            parts.append(part._replace(tensors=[each.detach() for each in part.tensors]))
            pairs = zip(part.tensors, self._cut.outputs, strict=False)
            self._lengths.append([0 if axis is None else x.shape[axis] for x, axis in pairs])
            del part, pairs
        torch.clear_autocast_cache()  # its casts of the weights have no graph
        for rows in self._rows[len(parts) :]:
            parts.append(self._imitated(parts[0], len(rows)))
        return parts[0], concatenated(parts, self._cut.outputs)

    def with_graph(
        self, tensors: list[Tensor], columns: Sequence[Any], module: nn.Module, *, verifies: bool
    ) -> list[Tensor]:
        """The call's tensors as autograd's results of its inputs and its parameters."""
        flags = self._cut.has_gradient
        outputs = [tensor for tensor, flag in zip(tensors, flags, strict=True) if flag]
        if not outputs:
            return tensors
        if verifies:
            place = flags.index(True)
            self._sample = _sample_of(self._own(outputs[0], place, 0))
        self._others = [None if isinstance(each, Tensor) else each for each in columns]
        self._parameters = [each for each in module.parameters() if each.requires_grad]
        inputs = [each if isinstance(each, Tensor) else None for each in columns]
        results = iter(_Recomputed.apply(self, outputs, len(inputs), *inputs, *self._parameters))  # type: ignore[no-untyped-call]
        return [next(results) if flag else x for x, flag in zip(tensors, flags, strict=True)]

    def backward(
        self, inputs: Sequence[Tensor | None], incoming: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The gradients of the inputs, and then of the parameters."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"`{self._name}` runs in parts, which allows no `create_graph` through it. Use "
                "ActivationCheckpointing in place of `micro_batch_size`, or pass `exact=False`."
            )
        columns: list[Any] = [
            other if x is None else x for x, other in zip(inputs, self._others, strict=True)
        ]
        totals: list[Tensor | None] = [None] * (len(columns) + len(self._parameters))
        axes = [*self._cut.inputs, *[None] * len(self._parameters)]
        sums = LongSums(self._parameters.copy if self._stage.gradients == "added" else list)
        with self._snapshot.rewound(self._name):
            for index, rows in enumerate(self._rows[: len(self._states)]):
                sums.before_pass(len(self._states))
                with self._stage.in_part():
                    gradients = self._part_backward(index, self._inputs(columns, rows), incoming)
                for place, gradient in enumerate(gradients):
                    if gradient is None:
                        continue
                    if (total := totals[place]) is None and axes[place] is None:
                        totals[place] = gradient.clone()
                        continue
                    if total is None:
                        total = totals[place] = torch.zeros_like(columns[place])
                    rows_of([total], (axes[place],), rows)[0].add_(gradient)
                del gradients
        sums.bring_back()
        return totals

    def _part_backward(
        self, index: int, columns: list[Any], incoming: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        for generator, state in zip(self._generators, self._states[index], strict=True):
            generator.set(state)
        with torch.enable_grad(), self._stage.in_part(with_graph=True):
            tensors = self._autocast.run(call_with, self._forward, self._arguments, columns).tensors
        torch.clear_autocast_cache()  # or the next part would use this one's graph
        places = [place for place, flag in enumerate(self._cut.has_gradient) if flag]
        self._verify(tensors[places[0]])
        pairs = [
            (tensors[place], self._own(gradient, place, index))
            for place, gradient in zip(places, incoming, strict=True)
            if gradient is not None and tensors[place].requires_grad
            if not index or self._cut.outputs[place] is not None
        ]
        del tensors
        if not pairs:
            return []
        outputs, gradients = zip(*pairs, strict=True)
        wanted = [x if isinstance(x, Tensor) and x.requires_grad else None for x in columns]
        if self._stage.gradients == "added":
            torch.autograd.backward(outputs, gradients)
            return [None if each is None else each.grad for each in wanted]
        wanted += self._parameters
        trained = [each for each in wanted if each is not None]
        found = iter(torch.autograd.grad(outputs, trained, gradients, allow_unused=True))
        results = [None if each is None else next(found) for each in wanted]
        return results[: len(columns)] if self._stage.gradients == "dropped" else results

    def _inputs(self, columns: Sequence[Any], rows: range) -> list[Any]:
        """A part's, each the start of a graph of its own."""
        detached = [each.detach() if isinstance(each, Tensor) else each for each in columns]
        pairs = zip(rows_of(detached, self._cut.inputs, rows), columns, strict=True)
        return [x.requires_grad_(y.requires_grad) if isinstance(y, Tensor) else x for x, y in pairs]

    def _own(self, joined: Tensor, place: int, index: int) -> Tensor:
        """A part's rows of an output, or of its gradient."""
        if (axis := self._cut.outputs[place]) is None:
            return joined
        start = sum(lengths[place] for lengths in self._lengths[:index])
        return joined.narrow(axis, start, self._lengths[index][place])

    def _imitated(self, first: Returned, rows: int) -> Returned:
        """As much memory as a part's result would take."""
        tensors = [
            x
            if axis is None
            else x.narrow(axis, 0, x.shape[axis] * rows // len(self._rows[0])).clone()
            for x, axis in zip(first.tensors, self._cut.outputs, strict=False)
        ]
        return first._replace(tensors=tensors)

    def _verify(self, output: Tensor) -> None:
        first, self._sample = self._sample, None
        if first is not None and (_sample_of(output) - first).norm() > 0.05 * first.norm():
            raise RuntimeError(
                f"`{self._name}` gave other results when a part ran again for its backward pass. "
                "It may hide its random state, as cuDNN's recurrent layers do: stack single layers "
                "with `nn.Dropout` between them, or pass `exact=False`."
            )


def _sample_of(output: Tensor) -> Tensor:
    entries = output.detach().flatten()
    return entries[:: len(entries) // _SAMPLE + 1].to(
        torch.promote_types(output.dtype, torch.float32), copy=True
    )


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: CallInParts, outputs: list[Tensor], columns: int, *inputs: Tensor | None
    ) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:columns])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.call.backward(ctx.saved_tensors, incoming)
