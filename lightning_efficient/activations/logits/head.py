"""Finding a model's head by what becomes of its products, and putting those off."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_efficient._shared.tensors import is_plain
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
        is_found: Whether a trial has shown that some logits need never be built.
        obstacle: Why that is not so, as the end of a sentence about the logits.
    """

    def __init__(self, model: nn.Module, blocks: Collection[nn.Module] = ()) -> None:
        super().__init__()
        inside = {id(each) for block in blocks for each in block.parameters()}
        weights = (x for x in model.parameters() if id(x) not in inside)
        shapes = [x.shape for x in weights if not nn.parameter.is_lazy(x) and x.ndim == 2]
        self.classes = {max(each) for each in shapes if _widens(max(each), min(each))}
        self.is_on = self.is_found = self.saw_compiler = False
        self.obstacle: str | None = None
        self._watcher: ChunkWatcher | None = None
        self._families: list[Family] | None = None
        self._copies: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()

    def deferring(self) -> AbstractContextManager[object]:
        """Surrounds a forward pass."""
        self._copies.clear()
        return self if self.is_on and self.classes else nullcontext()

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
        return func(*args, **(kwargs or {}))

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
        key = id(given), dtype, torch.is_grad_enabled()  # a loop over time steps shares one copy
        with self._watch(Chunk(classes, 0, 1, is_extra=True)):
            if (copy := self._copies.get(key)) is None:
                copy = self._copies[key] = weight.to(dtype, copy=True)
                vars(copy)["source"] = given  # so that its id stays its own
        product = Product(
            hidden.to(dtype, copy=True).reshape(-1, width),
            copy.view_as(copy),
            None if bias is None else bias.to(dtype, copy=True),
        )
        vars(product.weight)["source"] = copy
        shape = hidden.shape[:-1]
        numbers = torch.arange(shape.numel(), device=hidden.device).view(shape)
        has_gradient = any(x is not None and x.requires_grad for x in vars(product).values())
        family = Family(classes, width, self._watch)
        if self._families is not None:
            self._families.append(family)
        member = Member(family, lambda: product.of(product.hidden.view(*shape, width)))
        rows = Rows(product, numbers, len(shape), classes, dtype, has_gradient)
        return Logits.standing_for(rows, member)

    def _watch(self, chunk: Chunk) -> AbstractContextManager[None]:
        return nullcontext() if self._watcher is None else self._watcher(chunk)


def _widens(outputs: int, inputs: int) -> bool:
    return outputs >= _FEWEST_CLASSES and outputs > 2 * inputs
