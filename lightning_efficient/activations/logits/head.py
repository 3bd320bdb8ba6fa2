"""Finding a model's head by what becomes of its products, and putting those off."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_efficient._compat import fsdp
from lightning_efficient._shared.tensors import is_plain, tensors_in
from lightning_efficient.activations.logits.calls import Rows
from lightning_efficient.activations.logits.chunks import Chunk, ChunkWatcher
from lightning_efficient.activations.logits.deferred import Logits, may_defer
from lightning_efficient.activations.logits.formula import Product
from lightning_efficient.activations.logits.lineage import Family, Member

_FEWEST_CLASSES = 256
_MATMULS = torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__


class Head(TorchFunctionMode):
    """Inside ``deferring``, a product with many more outputs than inputs gives ``Logits``.

    Attributes:
        classes: The numbers of outputs that may be a head's, at first by the weights' shapes.
        is_on: Whether ``deferring`` does anything.
        is_entered: Whether it is doing so now.
        is_found: Whether a trial has shown that some logits need never be built.
        obstacle: Why that is not so, as the end of a sentence about the logits.
    """

    def __init__(self, model: nn.Module, blocks: Collection[nn.Module] = ()) -> None:
        super().__init__()
        inside = {id(each) for block in blocks for each in block.parameters()}
        weights = (x for x in model.parameters() if id(x) not in inside)
        shapes = [x.shape for x in weights if not nn.parameter.is_lazy(x) and x.ndim == 2]
        self.classes = {max(each) for each in shapes if _widens(max(each), min(each))}
        self.is_on = self.is_entered = self.is_found = self.saw_compiler = False
        self.obstacle: str | None = None
        self._watcher: ChunkWatcher | None = None
        self._families: list[Family] | None = None
        self._copies: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self._borrowers: weakref.WeakKeyDictionary[Member, Tensor] = weakref.WeakKeyDictionary()

    @contextmanager
    def deferring(self, *, weights_stay: bool = False) -> Iterator[None]:
        """Surrounds a forward pass. If the ``weights_stay`` for now, call ``release`` later."""
        was_entered, self.is_entered = self.is_entered, bool(self.is_on and self.classes)
        try:
            with self if self.is_entered else nullcontext():
                yield
        finally:
            self.is_entered = was_entered
            if not (weights_stay or was_entered):
                self.release()

    def release(self) -> None:
        """The weights may change from now on, so logits that are still in use get a copy."""
        copies: dict[object, Tensor] = {}
        for member, weight in list(self._borrowers.items()):
            if member.value is None:
                if (key := (weight.data_ptr(), weight.shape, weight.stride())) not in copies:
                    with self._watch(Chunk(len(weight), 0, 1, is_extra=True)):
                        copies[key] = weight.detach().clone()
                weight.data = copies[key]
        self._borrowers.clear()
        self._copies.clear()

    @contextmanager
    def watched_by(self, watcher: ChunkWatcher) -> Iterator[None]:
        """Surrounds both passes of a rehearsal."""
        earlier, self._watcher = self._watcher, watcher
        try:
            yield
        finally:
            self._watcher = earlier

    @contextmanager
    def on_trial(self, *, keeps_reduced: bool = False) -> Iterator[None]:
        """Give up the products that are put off inside, unless one is never built.

        ``keeps_reduced`` spares any that was also reduced: it may be built only now and then.
        """
        self._families = families = list[Family]()
        try:
            yield
        finally:
            self._families = None
        useful = {x.classes for x in families if x.is_reduced and (keeps_reduced or not x.built_by)}
        for family in families:
            if (family.built_by or not keeps_reduced) and family.classes not in useful:
                self.classes.discard(family.classes)
                self.obstacle = family.built_by and f"the step gives them to `{family.built_by}`"
        self.is_found = bool(self.classes) and (self.is_found or bool(useful))

    def give_up(self, obstacle: str) -> None:
        """From now on nothing is put off."""
        self.classes, self.obstacle, self.is_found = set(), obstacle, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs or (func is F.linear and list(kwargs) == ["bias"]):
            is_linear = func is F.linear
            is_product = (is_linear or func in _MATMULS) and len(args) > 1
            if is_product and self._is_of_head(args[0], args[1], is_linear):
                if torch.compiler.is_compiling():
                    self.saw_compiler = True
                elif may_defer():
                    return self._put_off(func, *args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and self._borrowers and self._is_written(func, args):
            self.release()
        return func(*args, **(kwargs or {}))

    def _is_written(self, func: Callable[..., Any], args: Any) -> bool:
        """Whether a call changes a weight that logits rest on, as a teacher's update does."""
        name = getattr(func, "__name__", "")
        if name != "__setitem__" and (name.startswith("__") or not name.endswith("_")):
            return False
        borrowed = {each.untyped_storage().data_ptr() for each in self._borrowers.values()}
        written = filter(is_plain, tensors_in(args[:1]))
        return any(each.untyped_storage().data_ptr() in borrowed for each in written)

    def _is_of_head(self, hidden: Any, weight: Any, is_linear: bool) -> bool:
        if not (isinstance(weight, Tensor) and weight.ndim == 2 and hidden.ndim >= 2):
            return False
        classes, width = weight.shape if is_linear else weight.shape[::-1]
        return any(classes == each for each in self.classes) and _widens(classes, width)

    def _put_off(
        self, func: Callable[..., Any], hidden: Tensor, given: Tensor, bias: Tensor | None = None
    ) -> Any:
        weight = given if func is F.linear else given.T
        (classes, width), operands = weight.shape, [hidden, given, *[bias] * (bias is not None)]
        is_usual = hidden.is_floating_point() and hidden.numel() and hidden.shape[-1] == width
        is_usual = is_usual and (bias is None or bias.shape == (classes,))
        if not (is_usual and all(is_plain(x) and x.device == hidden.device for x in operands)):  # type: ignore[arg-type, union-attr]
            return func(*operands)
        dtype = F.linear(hidden.new_empty(0, 1), weight.new_empty(1, 1)).dtype  # autocast's
        is_borrowed = dtype == weight.dtype and not fsdp.all_units()  # which free their weights
        with self._watch(Chunk(classes, 0, 1, is_extra=True)):
            source = weight if is_borrowed else self._copy_of(given, weight, dtype)
        product = Product(
            hidden.to(dtype, copy=True).reshape(-1, width),
            source.view_as(source) if torch.is_grad_enabled() else source.detach(),
            None if bias is None else bias.to(dtype, copy=True),
        )
        vars(product.weight)["source"] = source
        shape = hidden.shape[:-1]
        numbers = torch.arange(shape.numel(), device=hidden.device).view(shape)
        has_gradient = any(x is not None and x.requires_grad for x in vars(product).values())
        family = Family(classes, width, self._watch)
        if self._families is not None:
            self._families.append(family)
        member = Member(family, lambda: product.of(product.hidden.view(*shape, width)))
        if is_borrowed:
            self._borrowers[member] = product.weight
        rows = Rows(product, numbers, len(shape), classes, dtype, has_gradient)
        return Logits.standing_for(rows, member)

    def _copy_of(self, given: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        key = id(given), dtype, torch.is_grad_enabled()  # a loop over time steps shares one
        if (copy := self._copies.get(key)) is None:
            copy = self._copies[key] = weight.to(dtype, copy=True)
            vars(copy)["source"] = given  # so that its id stays its own
        return copy

    def _watch(self, chunk: Chunk) -> AbstractContextManager[None]:
        return nullcontext() if self._watcher is None else self._watcher(chunk)


def _widens(outputs: int, inputs: int) -> bool:
    return outputs >= _FEWEST_CLASSES and outputs > 2 * inputs
