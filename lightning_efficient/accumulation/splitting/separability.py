"""Finding out whether a module's call can run in parts, and along which dimensions."""

import functools
import gc
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.graph import leaves_of
from lightning_efficient._shared.rehearsal import NeedsIterator
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient._shared.trees import leaves
from lightning_efficient.accumulation.splitting.calls import (
    Axes,
    Flat,
    call_with,
    rows_in,
    rows_of,
    shape_of,
)
from lightning_efficient.accumulation.splitting.cutting import Rows
from lightning_efficient.accumulation.splitting.logged import Recorder
from lightning_efficient.accumulation.splitting.trial import (
    SEED,
    Trial,
    changed_buffer,
    excess,
    is_fatal,
)

_MOST_ROWS, _MOST_GUESSES = 5, 8


class Cut(NamedTuple):
    """How a call runs in parts.

    Attributes:
        has_gradient: For each output.
        spared: The bytes that a row's graph holds beside its inputs and outputs.
    """

    inputs: Axes
    outputs: Axes
    has_gradient: tuple[bool, ...]
    spared: float


Verdict: TypeAlias = Cut | Literal["mixes", "whole"]
"""A call runs whole because it mixes its rows, or for another reason."""


class _Run(NamedTuple):
    outputs: list[list[Tensor]]  # for each part
    atoms: list[Any]
    buffers: dict[str, Tensor]
    left_behind: set[tuple[int, int]]  # each tensor's bytes and checksum
    precision: float


class _Inseparable(Exception):
    """No other choice of dimensions would help."""


class CallCheck:
    """Runs a few of a call's rows together, and then apart.

    Args:
        model: All that the call may change.
    """

    def __init__(
        self,
        model: nn.Module,
        record: Recorder,
        module: nn.Module,
        forward: Callable[..., Any],
        arguments: Flat,
        columns: Sequence[Any],
    ) -> None:
        self._model, self._record, self._module = model, record, module
        self._forward, self._arguments = forward, arguments
        self._flags = [isinstance(x, Tensor) and x.requires_grad for x in columns]
        self._columns = [x.detach() if isinstance(x, Tensor) else x for x in columns]
        self._needs_graph, self._autocasts, self._mixes = torch.is_grad_enabled(), False, False

    def __call__(self, samples: int, size: int) -> Verdict:
        """For a batch of ``samples`` in parts of ``size``."""
        for axes in itertools.islice(guesses(self._columns, samples), _MOST_GUESSES):
            for self._autocasts in False, True:  # some kernels take nothing but half precision
                try:
                    if (cut := self._try(axes, size)) is not None:
                        return cut
                    break
                except (_Inseparable, NeedsIterator):
                    return "whole"
                except Exception as error:
                    if is_fatal(error):
                        raise
        return "mixes" if self._mixes else "whole"

    def _try(self, axes: Axes, size: int) -> Cut | None:
        total = rows_in(self._columns, axes)
        number = min(max(size, 2), _MOST_ROWS)
        first = 2 if number == _MOST_ROWS else 1
        spread = [round(at * (total - 1) / (number - 1)) for at in range(number)]
        for turn, rows in enumerate([spread, [(row + 1) % total for row in spread[::-1]]]):
            run = partial(self._run, axes, turn=turn)
            whole = run([rows])
            sizes = list(shape_of(whole.outputs[0][0])) if whole.outputs[0] else []
            mixed, self._mixes = self._mixes, self._mixes or number in sizes  # if the rest fails
            apart = run([rows[:first], rows[first:]])
            self._mixes = mixed
            if _reduces_rows(whole, apart, partial(run, [rows], jitters=True)):
                raise _Inseparable  # and a guess that left its inputs whole would need their memory
            if (outputs := _output_axes(whole, apart)) is None:
                return None
            if not _agree(whole, apart, outputs, partial(run, [rows], jitters=True)):
                self._mixes |= None not in outputs  # or else it may merely return a loss too
                return None
            # What a call leaves in an attribute or a hook must not depend on its rows.
            if not whole.left_behind <= apart.left_behind:  # noqa: SIM102
                if not run([rows], collects=True).left_behind <= apart.left_behind:
                    raise _Inseparable
        assert outputs is not None
        if not self._needs_graph:
            return Cut(axes, outputs, (False,) * len(outputs), 0)
        has_gradient, spared, gradient, precision = self._run_backward(axes, rows[:first], 1.0)
        other = self._run_backward(axes, rows[:first], SEED)[2]
        if excess(gradient, [other], precision, gradient.clone) > 1:
            raise _Inseparable  # a gradient joins in backward, and would do so for each part
        return Cut(axes, outputs, has_gradient, spared / first)

    def _run(
        self,
        axes: Axes,
        parts: list[Rows],
        turn: int,
        jitters: bool = False,
        collects: bool = False,
    ) -> _Run:
        trial, outputs, atoms = Trial(self._model, turn, jitters=jitters), [], []
        with trial.running([self._arguments.template], autocasts=self._autocasts), torch.no_grad():
            for rows in parts:
                tensors, own = self._call(axes, rows)
                with torch_ops.without_dispatch_modes():
                    outputs.append([each.detach().clone() for each in tensors])
                atoms.append(own)
                del tensors
                trial.repeat_draws()
            if trial.has_communicated or trial.written_weight():
                raise _Inseparable
            if collects:
                gc.collect()
            with torch_ops.without_dispatch_modes():
                left = {(each.nbytes(), _checksum(each)) for each in trial.alive()}
            return _Run(outputs, atoms, trial.buffers(), left, trial.precision)

    def _run_backward(
        self, axes: Axes, rows: Rows, seed: float
    ) -> tuple[tuple[bool, ...], int, Tensor, float]:
        """Which outputs have gradients, the graph's bytes, the gradient's sketch and precision."""
        trial, factor = Trial(self._model), torch.ones((), requires_grad=True)
        own = [*self._module.parameters(), factor]
        is_in_block = torch_ops.has_saved_tensor_hooks()  # which would count what this saves
        with (
            trial.running([self._arguments.template], autocasts=self._autocasts),
            saved_tensors_hooks(Tensor.detach, lambda x: x) if is_in_block else nullcontext(),
        ):
            tensors, _ = self._call(axes, rows, factor)
            held = sum(each.nbytes() for each in trial.alive())
            held -= sum(x.nbytes for x in tensors if is_plain(x)) + self._input_bytes
            flags = tuple(each.requires_grad for each in tensors)
            if any(isinstance(x, Tensor) and x.grad_fn for x in leaves(self._module)):
                raise _Inseparable  # the step may add that to its loss
            loss = sum((x.float().sin().sum() for x in tensors if x.requires_grad), factor * 0)
            if not set(leaves_of(loss)) <= set(own):
                raise _Inseparable  # a tensor with a graph comes in by another way
            return flags, max(held, 0), trial.gradient_of(loss, own, seed), trial.gradient_precision

    def _call(
        self, axes: Axes, rows: Rows, factor: Tensor | None = None
    ) -> tuple[list[Tensor], Any]:
        """The inputs are copies, so that the trial sees who keeps them."""
        with torch_ops.without_dispatch_modes():
            columns = rows_of(self._columns, axes, rows)
        for place, column in enumerate(columns):
            if isinstance(column, Tensor):
                own = factor if self._flags[place] else None
                columns[place] = column.clone() if own is None else column * own
        inputs = [each for each in columns if isinstance(each, Tensor)]
        versions = torch_ops.versions(inputs)
        self._input_bytes = sum(each.nbytes for each in inputs if is_plain(each))
        with self._record() as logs:
            returned = call_with(self._forward, self._arguments, columns)
        if logs or versions != torch_ops.versions(inputs) or returned.changes_arguments:
            raise _Inseparable
        return returned.tensors, returned.flat.atoms


def guesses(columns: Sequence[Any], samples: int) -> Iterator[Axes]:
    """The ways in which rows may lie in the columns, the likeliest first."""
    shapes = list(map(shape_of, columns))
    lengths = [shape[0] for shape in shapes if shape]
    # Time may come first in the call alone, or in the batch too, which then counts it as samples.
    lengths += [x[1] for x in shapes if len(x) > 1 and (x[0] == samples or x[1] % samples == 0)]
    ranked = sorted(dict.fromkeys(lengths), key=lambda x: (x != samples, x % samples != 0))
    for length in (each for each in ranked if each > 1):
        options = [[*(at for at, x in enumerate(shape) if x == length), None] for shape in shapes]
        choices = itertools.islice(itertools.product(*options), _MOST_GUESSES - 2)
        yield from (axes for axes in choices if set(axes) != {None})


def _reduces_rows(whole: _Run, apart: _Run, jittered: Callable[[], _Run]) -> bool:
    """Whether the call returns a number, such as a loss, that depends on its rows."""
    return any(
        excess(own, [piece], whole.precision, partial(lambda at: jittered().outputs[0][at], at)) > 1
        for at, (own, piece) in enumerate(zip(whole.outputs[0], apart.outputs[0], strict=False))
        if not own.ndim
    )


def _output_axes(whole: _Run, apart: _Run) -> Axes | None:
    """For each output, the one dimension in which the parts' sizes add up to the whole's."""
    if len({len(each) for each in (*whole.outputs, *apart.outputs)}) > 1:
        return None
    axes: list[int | None] = []
    for joined, *pieces in zip(*whole.outputs, *apart.outputs, strict=True):
        if not all(is_plain(each) and each.ndim == joined.ndim for each in (joined, *pieces)):
            return None
        differing = {at for x in pieces for at in range(x.ndim) if x.shape[at] != joined.shape[at]}
        if len(differing) > 1:
            return None
        axes.append(next(iter(differing), None))
    is_same = all(each == whole.atoms[0] for each in apart.atoms)
    return tuple(axes) if is_same and set(axes) - {None} else None


def _agree(whole: _Run, apart: _Run, axes: Axes, jittered: Callable[[], _Run]) -> bool:
    jittered, precision = functools.cache(jittered), max(whole.precision, apart.precision)
    for place, axis in enumerate(axes):
        pieces = [outputs[place] for outputs in apart.outputs]
        other = partial(lambda place: jittered().outputs[0][place], place)
        for joined in pieces if axis is None else [torch.cat(pieces, axis)]:
            if excess(whole.outputs[0][place], [joined], precision, other) > 1:
                return False
    return (
        changed_buffer(whole.buffers, apart.buffers, precision, lambda: jittered().buffers) is None
    )


def _checksum(storage: torch.UntypedStorage) -> int:
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return zlib.crc32(data.cpu().numpy().data)
