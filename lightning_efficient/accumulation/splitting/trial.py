"""Rehearsing a few samples in such a way that runs of different sizes can be compared."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp import local
from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.generators import global_generators
from lightning_efficient._shared.gradients import accelerator_of
from lightning_efficient._shared.graph import leaves_of
from lightning_efficient._shared.isolation import IsolationMode
from lightning_efficient._shared.local_fsdp import LocalFSDP
from lightning_efficient._shared.memory import is_out_of_memory
from lightning_efficient._shared.rehearsal import rehearsing
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient._shared.tensors import is_plain, tensors_in
from lightning_efficient._shared.trees import leaves
from lightning_efficient.accumulation.splitting.draws import draw_alike, without_dropout
from lightning_efficient.accumulation.splitting.shared_draws import SCALARS
from lightning_efficient.accumulation.splitting.widening import HALVES, WideConvolutions, widened

SEED = 0.125
"""Starts a backward pass that is compared with one from 1. A power of two rounds nothing."""

_COMPARED = 2**17
_SKETCH = 8  # the rows and the columns that stand for a tensor of any size


class Trial(torch_ops.DispatchMode):
    """One rehearsal, in which all samples draw the same random numbers.

    Args:
        turn: Trials of different turns draw different numbers.
        jitters: Disturb each product a little more than rounding does, to see how far that spreads.

    Attributes:
        precision: The relative error that the coarsest dtype so far allows in any case.
        gradient_precision: The same for gradients, which are rounded to their weights' dtype.
        draws_for_batch: Whether a number was drawn by which a step may choose a branch.
        has_dead_weights: Whether some gradient was all zeros, which may hide a term for now.
    """

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, turn: int = 0, *, jitters: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._turn, self._jitters = model, turn, jitters
        self._isolation = IsolationMode()
        self._shards = LocalFSDP(self._isolation)
        self._device = accelerator_of(model.parameters())
        self._generators = global_generators(frozenset([self._device]))
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._buffers: dict[str, Tensor] = {}
        self._ends: list[Any] = []  # for each part, the state of each generator
        self.precision = self.gradient_precision = 1e-12
        self._scalars, self._is_wide, self._is_in_backward = 0, False, False
        self.draws_for_batch = self.has_dead_weights = False

    @property
    def has_communicated(self) -> bool:
        """Whether anything but FSDP2 has called a collective."""
        return self._isolation.has_communicated

    @contextmanager
    def running(self, arguments: Sequence[Any], *, autocasts: bool) -> Iterator[list[Any]]:
        """Yield stand-ins for the arguments. Autocast's rounding would hide a small term."""
        owners = [self._model, context_of(self._model).scaler, *kept_by_hooks(self._model)]
        with (
            torch_ops.without_dispatch_modes(),  # a trial may run inside a planner's rehearsal
            rehearsing(owners, arguments, self._isolation, self._shards) as stand_ins,
            ExitStack() as stack,
            warnings.catch_warnings(action="ignore"),
        ):
            if not autocasts:
                stack.enter_context(torch.autocast(self._device.type, enabled=False))
                self._is_wide = context_of(self._model).sharding is None
            if self._is_wide and any(each.dtype in HALVES for each in self._model.parameters()):
                stack.enter_context(WideConvolutions())
            if self._is_wide and (default := torch.get_default_dtype()) in HALVES:
                stack.callback(torch.set_default_dtype, default)
                torch.set_default_dtype(torch.float32)
            for device in {self._device, torch.device("cpu")}:
                torch.rand(self._turn, device=device)
            self._states = [each.get() for each in self._generators]
            self._weights = {name: local(each).data_ptr() for name, each in self._named()}
            self._buffers = {name: _finite(each) for name, each in self.buffers().items()}
            with self:
                yield stand_ins

    def repeat_draws(self) -> None:
        """Let the next part draw what the last one did from Python's and NumPy's generators."""
        with torch_ops.without_dispatch_modes():
            for generator, state in zip(self._generators, self._states, strict=True):
                self.draws_for_batch |= not generator.is_unused(state, now := generator.get())
                generator.set(state)
                self._ends.append(now)

    def shared_draws(self, apart: "Trial") -> set[int | str]:
        """The sources from which each of that trial's parts drew what this whole one did."""
        count, found = len(self._generators), set[int | str]()
        if 0 < self._scalars * len(apart._ends) <= apart._scalars * count:
            found.add(SCALARS)
        for at, (generator, start) in enumerate(zip(self._generators, self._states, strict=True)):
            ends = [self._ends[at], *apart._ends[at::count]]
            is_alike = all(generator.is_unused(ends[0], each) for each in ends)
            if is_alike and not generator.is_unused(start, ends[0]):
                found.add(at)
        return found

    def gradient_of(self, loss: Tensor, parameters: Sequence[Tensor], seed: float) -> Tensor:
        """A sketch of the gradients, from a backward pass that starts with ``seed``.

        Each gradient is freed at once. ``.grad`` and its hooks see nothing.
        """
        total = torch.zeros(_SKETCH**2, dtype=torch.float64, device="cpu")
        places = {parameter: place for place, parameter in enumerate(parameters)}

        def note(parameter: Tensor, gradient: Tensor | None) -> None:
            if gradient is not None and parameter in places:
                with torch_ops.without_dispatch_modes():
                    total.add_(own := sketch(gradient, places[parameter]), alpha=1 / seed)
                    self.has_dead_weights |= not own.any()

        self._is_in_backward = True
        with torch.autocast(self._device.type, enabled=False):
            if context_of(self._model).sharding is None:
                # A reentrant checkpoint hides its parameters from the graph.
                trained = {*leaves_of(loss), *(each for each in parameters if each.requires_grad)}
                _backward_without_keeping(loss * seed, list(trained), note)
            else:
                self._shards.backward(loss * seed, note)
        self._is_in_backward = False
        torch.clear_autocast_cache()
        return total

    def buffers(self) -> dict[str, Tensor]:
        """A sketch of how each has changed."""
        with torch_ops.without_dispatch_modes():
            now = {name: sketch(x) for name, x in self._model.named_buffers() if not is_lazy(x)}
            return {name: each - self._buffers.get(name, 0) for name, each in now.items()}

    def written_weight(self) -> str | None:
        """The name of a parameter that was changed, if any was."""
        with torch_ops.without_dispatch_modes():
            for name, parameter in self._named():
                own = local(parameter)
                if own.data_ptr() != self._weights.get(name) or self._isolation.has_written(own):
                    return name
        return None

    def alive(self) -> list[torch.UntypedStorage]:
        """What the trial's operators have made, and somebody still holds."""
        torch.clear_autocast_cache()
        return list(self._made)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs, has_dropout = without_dropout(func, args, kwargs or {})
        # Autograd insists that a gradient has the dtype of its weight.
        is_handed_over = self._is_in_backward and torch_ops.name_of(func) == "_to_copy"
        if self._is_wide and not is_handed_over:
            args, kwargs = widened(func, args, kwargs)
        if not has_dropout and torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            result = draw_alike(func, args, kwargs)
            self.draws_for_batch |= isinstance(result, Tensor) and not result.ndim
            self._scalars += isinstance(result, Tensor) and result.numel() == 1
        else:
            result = func(*args, **kwargs)
        given = tensors_in((args, *kwargs.values()))
        older = {id(each.untyped_storage()) for each in given if is_plain(each)}
        for made in filter(is_plain, tensors_in(result)):
            if id(storage := made.untyped_storage()) in older:
                continue
            self._made.add(storage)
            if self._is_wide and is_handed_over and made.dtype in HALVES:
                self.gradient_precision = max(self.gradient_precision, torch.finfo(made.dtype).eps)
            elif made.is_floating_point() and made.numel():
                self.precision = max(self.precision, precision_of(made.dtype))
                self.gradient_precision = max(self.gradient_precision, self.precision)
                if self._jitters and made.ndim and torch_ops.flop_formula(func):
                    _jitter(made)
        return result

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        return (pair for pair in named_parameters(self._model).items() if not is_lazy(pair[1]))


def precision_of(dtype: torch.dtype) -> float:
    """The relative error of a few roundings."""
    return min(16 * torch.finfo(dtype).eps, 0.02)


def is_fatal(error: BaseException) -> bool:
    """Whether an error tells of the device, rather than of what was tried."""
    return is_out_of_memory(error) or isinstance(error, torch.AcceleratorError)


def excess(
    whole: Tensor, terms: Sequence[Tensor], precision: float, jittered: Callable[[], Tensor]
) -> float:
    """The gap between ``whole`` and the terms' sum, as a multiple of what rounding explains.

    ``jittered`` gives ``whole`` from a trial that jitters. It is called only if that matters.
    """
    if any(term.shape != whole.shape for term in terms):
        return torch.inf
    if whole.numel() > _COMPARED:  # logits, for one, whose copies in float64 would set the peak
        step = whole.numel() // _COMPARED * 2 + 1
        first, *rest = (each.flatten()[::step] for each in (whole, *terms))
        return excess(first, rest, precision, lambda: jittered().flatten()[::step])
    whole, total = whole.double(), sum((term.double() for term in terms), torch.zeros(()))
    is_same = torch.isclose(whole, total, rtol=0, atol=0, equal_nan=True)  # as infinities may be
    gap = (whole - total).masked_fill(is_same, 0).norm().nan_to_num(torch.inf, torch.inf).item()
    if not gap:
        return 0.0
    allowed = precision * sum(_finite(term).norm().item() for term in (whole, *terms)) / 2
    if gap > allowed and (other := jittered()).shape == whole.shape:
        allowed += 4 * _finite(whole - other).norm().item()
    return float(gap / allowed if allowed else torch.inf)


def changed_buffer(
    whole: dict[str, Tensor],
    apart: dict[str, Tensor],
    precision: float,
    jittered: Callable[[], dict[str, Tensor]],
) -> str | None:
    """The name of one that parts change otherwise than the whole does, however slightly that is."""
    for name, own in whole.items():
        other = functools.partial(lambda name: jittered()[name], name)
        if excess(own, [apart.get(name, own)], max(precision, 1e-3), other) > 1:
            return name
    return None


def sketch(tensor: Tensor, seed: int = 0) -> Tensor:
    """A random linear map to a few numbers, which keeps distances to within a tenth or two."""
    tensor = local(tensor.detach())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not (tensor.numel() and (tensor.is_sparse or is_plain(tensor))):
        return torch.zeros(_SKETCH**2, dtype=torch.float64, device="cpu")
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    if not (tensor.is_sparse and tensor.ndim == 2):
        tensor = tensor.to_dense().reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
    generator = torch.Generator().manual_seed(seed)
    left, right = (
        torch.randn(length, _SKETCH, generator=generator, device="cpu").to(
            tensor.device, tensor.dtype
        )
        for length in tensor.shape
    )
    with torch.autocast(tensor.device.type, enabled=False):
        return (left.T @ (tensor @ right)).flatten().cpu().double()


def kept_by_hooks(model: nn.Module) -> Iterator[Any]:
    """Where a model's hooks may collect what they see, for the step to read later."""
    for hook in filter(callable, leaves(model)):
        yield from referred_to_by(hook, global_kinds=(list, dict))


def referred_to_by(function: Any, global_kinds: tuple[type, ...] = (object,)) -> Iterator[Any]:
    """What a function is bound to, its closure, and its globals of these kinds."""
    if isinstance(function, functools.partial):
        yield from (*function.args, *function.keywords.values())
        function = function.func
    if inspect.ismethod(function):
        yield function.__self__
    elif inspect.isfunction(function):
        with suppress(ValueError):  # a variable that has no value yet
            names = inspect.getclosurevars(function)
            shared = (each for each in names.globals.values() if isinstance(each, global_kinds))
            yield from (*names.nonlocals.values(), *shared)
    elif isinstance(function, nn.Module):
        yield function


def _finite(values: Tensor) -> Tensor:
    return values.double().nan_to_num(0, 0, 0)


def _jitter(product: Tensor) -> None:
    """In a fixed pattern, so that a recomputed block repeats it."""
    amplitude = torch.finfo(product.dtype).eps * (4 if product.element_size() > 2 else 1)
    pattern = torch.arange(product.shape[-1], device=product.device).square().cos()
    product.addcmul_(product, pattern.to(product.dtype), value=amplitude)


def _backward_without_keeping(
    loss: Tensor, trained: Sequence[Tensor], note: Callable[[Tensor, Tensor | None], None]
) -> None:
    earlier = [leaf.grad for leaf in trained]
    with torch_ops.without_gradient_hooks(trained), ExitStack() as hooks:
        try:
            for leaf in trained:
                leaf.grad = None
                hooks.enter_context(leaf.register_hook(functools.partial(note, leaf)))
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(_free_gradient))
            loss.backward()
        finally:
            for leaf, gradient in zip(trained, earlier, strict=True):
                leaf.grad = gradient


def _free_gradient(leaf: Tensor) -> None:
    leaf.grad = None
