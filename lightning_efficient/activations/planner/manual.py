"""Rehearsing a step that runs its own backward passes, and steps its own optimizers."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp import is_dtensor
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.graph import leaves_of
from lightning_efficient._shared.local_fsdp import LocalFSDP
from lightning_efficient._shared.peers import Peers
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient._shared.tensors import is_plain, tensors_in
from lightning_efficient._shared.trees import mapped
from lightning_efficient.activations.planner.tracker import Tracker

_LONGEST_TURN = 8
_MOST_STEPS = 32  # a loop that waits for its loss to fall would never end, since no weight moves


class _SeenEnough(BaseException):
    """Ends a rehearsal early. It is no ``Exception``, which the step might catch."""


class ManualStep(NamedTuple):
    """What a rehearsal must know of such a step.

    Attributes:
        optimizers: Their steps only call their closures.
        later: Gives the step of the batch that comes so many after this one.
    """

    optimizers: Sequence[Optimizer]
    later: Callable[[int], Callable[..., Any]]


def rehearse_manual(
    model: nn.Module, batch: Sequence[Any], manual: ManualStep, tracker: Tracker, shards: LocalFSDP
) -> None:
    """Repeat the step until each optimizer has had its turn, which a generator has not each time.

    Call it inside ``rehearsing``.
    """
    optimized = (x for each in manual.optimizers for x in optimized_parameters(each))
    parameters = [*named_parameters(model).values(), *optimized]
    passes = _BackwardPasses(list(dict.fromkeys(parameters)), tracker, shards)
    waiting, patches = set(manual.optimizers), Patches()
    counts = {optimizer: count(1) for optimizer in waiting}

    def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        loss = None if closure is None else closure()
        tracker.note_optimizer_step()
        waiting.discard(optimizer)
        if next(counts[optimizer]) >= _MOST_STEPS:
            raise _SeenEnough
        return loss

    try:
        passes.begin()
        patches.wrap(torch.autograd, "backward", passes.backward)
        patches.replace(Peers, "gather", lambda peers, own: [[float(x)] * peers.size for x in own])
        for optimizer in manual.optimizers:
            patches.replace(optimizer, "step", partial(step, optimizer))
        for later in range(_LONGEST_TURN):
            # In new containers, since a step may take its batch apart.
            manual.later(later)(*mapped(tuple(batch), _aliased, torch.is_tensor))
            if not waiting:
                break
    except _SeenEnough:
        pass
    finally:
        patches.restore()
        passes.end()


class _BackwardPasses:
    """Computes gradients past ``.grad``, whose hooks would wake DDP's reducer.

    The step may look at them, clip them and clear them. So the parameters get zeros in their place,
    which all share the memory of the largest.
    """

    def __init__(self, parameters: list[Tensor], tracker: Tracker, shards: LocalFSDP) -> None:
        self._tracker, self._shards = tracker, shards
        self._parameters = {each for each in parameters if is_plain(each)}
        self._is_sharded = any(map(is_dtensor, parameters))
        self._zeros: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._earlier: dict[Tensor, Tensor | None] = {}

    def begin(self) -> None:
        """Keep the real gradients out of the step's reach."""
        for parameter in self._parameters:
            self._earlier[parameter] = parameter.grad
            if parameter.grad is not None:
                parameter.grad = self._zeros_for(parameter)

    def end(self) -> None:
        """Put them back."""
        for leaf, gradient in self._earlier.items():
            leaf.grad = gradient

    def backward(
        self,
        original: Callable[..., None],
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        *,
        inputs: Any = None,
        **_: Any,
    ) -> None:
        """Stands in for ``torch.autograd.backward``, without the checks of newer releases."""
        if not self._tracker.trace.gradients:
            self._tracker.start_backward()
        options = {"retain_graph": retain_graph, "create_graph": create_graph}
        if self._is_sharded:
            self._backward_sharded(partial(original, grad_tensors=grad_tensors, **options), tensors)
            return
        roots = list(tensors_in([tensors]))
        every = chain((each for each in roots if each.is_leaf), leaves_of(*roots))
        leaves = list(dict.fromkeys(every if inputs is None else tensors_in(inputs)))
        with ExitStack() as hooks:
            for leaf in self._parameters.intersection(leaves):
                hooks.enter_context(leaf.register_hook(partial(drop_gradient, self._tracker, leaf)))
            gradients = torch.autograd.grad(
                tensors, leaves, grad_tensors, retain_graph, create_graph, allow_unused=True
            )
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None and leaf in self._parameters:
                leaf.grad = self._zeros_for(leaf)
            elif gradient is not None:  # such as an input, which is being perturbed
                if self._tracker.find(leaf) is None:  # or its gradient would outlive it
                    self._earlier.setdefault(leaf, leaf.grad)
                leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad + gradient

    def _backward_sharded(self, backward: Callable[..., None], loss: Tensor) -> None:
        patches = Patches()
        patches.replace(torch.autograd, "backward", backward)
        try:
            self._shards.backward(loss, lambda _, x: self._tracker.note_whole_gradient(x))
        finally:
            patches.restore()

    def _zeros_for(self, parameter: Tensor) -> Tensor:
        with torch_ops.without_dispatch_modes():
            if (kind := (parameter.dtype, parameter.device)) not in self._zeros:
                alike = (x for x in self._parameters if (x.dtype, x.device) == kind)
                self._zeros[kind] = parameter.new_zeros(max(map(Tensor.numel, alike)))
            return self._zeros[kind][: math.prod(parameter.shape)].view(parameter.shape)


def drop_gradient(tracker: Tracker, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Free each at once, or a rehearsal would hold a second set beside those in ``.grad``."""
    if gradient is None:
        return None
    tracker.note_gradient(parameter, gradient)
    with torch_ops.without_dispatch_modes():
        return gradient.new_zeros(()).expand_as(gradient) if is_plain(gradient) else gradient


def _aliased(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach()
