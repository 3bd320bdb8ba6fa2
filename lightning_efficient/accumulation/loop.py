"""One window in a plain loop, under Fabric or in manual optimization."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import fsdp, torch_wrappers
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.arguments import check_flag
from lightning_efficient._shared.context import StepContext, context_of, unwrap
from lightning_efficient._shared.gradients import accelerator_of, gradient_values
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.accumulation.graph import leaves_of, loss_in
from lightning_efficient.accumulation.lockstep import Lockstep
from lightning_efficient.accumulation.reduction import ReduceScatter, check_reduce_scatter
from lightning_efficient.accumulation.splitting import copied
from lightning_efficient.accumulation.weights import Count, Weigher, Weight, check_weight
from lightning_efficient.accumulation.window import Window

Batch = TypeVar("Batch")

_WEIGHERS: WeakKeyDictionary[nn.Module, dict[object, Weigher]] = WeakKeyDictionary()


def accumulate(
    model: nn.Module,
    micro_batches: Iterable[Batch],
    loss_fn: Callable[[Batch], Any],
    *,
    weight: Weight = "auto",
    normalize: bool = True,
    backward: Callable[[Tensor], object] | None = None,
    reduce_scatter: ReduceScatter = "micro_batch",
) -> Tensor:
    """Add to ``.grad`` the gradient of the one big batch that the micro-batches make up.

    Gradients are reduced once. Every rank must call this, each with one micro-batch or more.

    Args:
        model: The module that ``loss_fn`` calls, inside its DDP or Fabric wrapper if it has one;
            or, in manual optimization, the LightningModule.
        micro_batches: The window.
        loss_fn: Returns a micro-batch's mean loss, or a mapping with it under "loss". Except under
            DDP, None leaves the micro-batch out.
        weight: How much each micro-batch counts: "auto" (what its loss was divided by), None (all
            alike), "samples", "tokens", or a function of the batch.
        normalize: True takes the weighted mean, False the weighted sum, averaged over ranks.
        backward: ``fabric.backward``, or any function of the loss. The default is
            ``loss.backward()``, or ``manual_backward`` for a LightningModule that is training.
        reduce_scatter: Under FSDP2, "micro_batch" keeps only a shard of each gradient, and "window"
            keeps them whole, to send them once.

    Returns:
        The weighted mean loss over the window and all ranks, detached.
    """
    module, ddp = unwrap(model)
    context_of(model).require("Gradient accumulation")
    batches = _check_window(micro_batches, loss_fn, backward)
    settings = check_flag("normalize", normalize), check_reduce_scatter(reduce_scatter)
    weigher = _weigher_for(module, loss_fn, check_weight(weight, normalize))
    refuse_static_graph(ddp, len(batches), "accumulate")
    may_be_scaled = backward is not None
    backward = backward or _default_backward(module)
    (context := context_of(model)).refuse_join("`accumulate`")
    is_sharded = context.look_for_sharding("accumulate") is not None
    gradients = _Gradients(module, context)
    window = Window(model, gradients.parameters, *settings, may_be_scaled=may_be_scaled)
    device = accelerator_of(gradients.parameters())
    if is_sharded:
        with closing(gradients):
            _run_sharded(module, batches, loss_fn, backward, weigher, gradients, window)
        return window.mean_loss(device)
    reduction = _Reduction(module, ddp, reduces=context.group is not None)
    ddp = None if context.group is None else ddp  # while steps are local, DDP is not ours to steer

    with closing(reduction), closing(gradients):
        for position, batch in enumerate(batches, start=1):
            is_last = position == len(batches)
            with nullcontext() if is_last or ddp is None else ddp.no_sync():
                output, count = weigher.run(partial(loss_fn, batch), batch)
                if (loss := _check_loss(output, ddp)) is not None:
                    gradients.include(loss, rescaled=len(batches) > 1)
                    items = window.unit.convert(count)
                    # Another DDP wrapper may reduce on every pass, so all ranks need one divisor.
                    is_fixed = gradients.reach_outside and context.world_size > 1
                    if is_fixed and not is_last:
                        window.set_divisor(len(batches))
                    window.add(loss, items, None if is_last or is_fixed else len(batches))
                context.dropped_batch |= loss is None
                if is_last:
                    window.count_ranks(device)
                    window.close()
                    gradients.close()
                if loss is not None:
                    with (
                        _expecting_backward(loss),
                        window.weighing(loss, items),
                        reduction.checking(),
                        torch.autocast(device.type, enabled=False),
                    ):
                        backward(loss)
                del output, loss  # the next forward pass needs the memory
    return window.mean_loss(device)


def _weigher_for(module: nn.Module, loss_fn: Callable[..., Any], weight: Weight) -> Weigher:
    """One that has seen this loss before knows whether it must watch its calls, which is slow."""
    if weight not in ("auto", "tokens"):
        return Weigher(weight)
    function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
    key = weight, getattr(function, "__code__", type(function))
    return _WEIGHERS.setdefault(module, {}).setdefault(key, Weigher(weight))


def refuse_static_graph(ddp: DistributedDataParallel | None, length: int, piece: str) -> None:
    """Refuse a window of several micro-batches where DDP cannot hold a reduction back."""
    if length > 1 and ddp is not None and ddp.static_graph:
        raise ValueError(
            f"{piece} cannot run with `static_graph=True`: DDP learns the graph from a first "
            "backward pass that it must reduce, and crashes when accumulation holds that back. "
            "Remove `static_graph=True`."
        )


def _run_sharded(
    module: nn.Module,
    batches: list[Batch],
    loss_fn: Callable[[Batch], Any],
    backward: Callable[[Tensor], object],
    weigher: Weigher,
    gradients: "_Gradients",
    window: Window,
) -> None:
    """A rank with fewer micro-batches than another repeats its last, without weight."""
    context, device = context_of(module), accelerator_of(gradients.parameters())
    lockstep = Lockstep(module, window, device)
    if fsdp.held_gradients(module):
        raise ValueError(
            "FSDP2 still holds the gradients of a backward pass whose reduction was put off, and "
            "`accumulate` would weigh them too. Make that batch one of `micro_batches`."
        )
    length = lockstep.most(len(batches))
    pads = [copied(batches[-1]) for _ in range(length - len(batches))]

    def step(index: int) -> tuple[Any, Count]:
        if index >= len(batches):
            return loss_fn(pads.pop()), Count(0.0)
        return weigher.run(partial(loss_fn, batches[index]), batches[index])

    try:
        for index in range(length):
            output, agreed = lockstep.forward(partial(step, index), length)
            gradients.include(agreed.loss, rescaled=length > 1)
            if index < len(batches) and output is not None:
                window.add(agreed.loss, agreed.weight, None)
            context.dropped_batch |= output is None
            is_needed = agreed.has_loss
            if is_last := index == length - 1:
                is_needed = window.count_ranks(device)
                window.close()
                gradients.close()
            if is_needed:
                with (
                    _expecting_backward(agreed.loss),
                    lockstep.backward(agreed, agreed.loss, is_last=is_last),
                    torch.autocast(device.type, enabled=False),
                ):
                    backward(agreed.loss)
            del output, agreed  # the next forward pass needs the memory
    except BaseException:
        window.reduction.discard()
        raise


class _Gradients:
    """The tensors that the window's gradients reach, and what they held before it.

    A change of divisor multiplies ``.grad``. It must reach a parameter outside the model, such as
    a loss's own, and must spare a gradient that was there before.
    """

    def __init__(self, module: nn.Module, context: StepContext) -> None:
        self._module, is_sharded = module, context.sharding is not None
        own = named_parameters(module).values() if is_sharded else module.parameters()
        self._own = dict.fromkeys(own)
        self._context, self.reach_outside = context, False
        self._included: dict[Tensor, None] = {}
        self._earlier: list[tuple[Tensor, Tensor, float]] = []  # each with its loss scale
        context.set_aside = self._earlier

    def parameters(self) -> list[Tensor]:
        return list(self._included or self._own)

    def include(self, loss: Tensor, *, rescaled: bool) -> None:
        # The module's own too, because a reentrant checkpoint hides its leaves.
        trained = [] if self._included else [each for each in self._own if each.requires_grad]
        sharded = fsdp.sharded_by_gathered(self._module) if self._context.sharding else {}
        leaves = (sharded.get(each, each) for each in leaves_of(loss))
        new = [each for each in dict.fromkeys([*trained, *leaves]) if each not in self._included]
        outside = [each for each in new if isinstance(each, nn.Parameter) and each not in self._own]
        self.reach_outside |= bool(outside)
        if outside and self._context.sharding:
            raise ValueError(
                f"The loss trains {len(outside)} parameters outside the sharded model that "
                "`accumulate` was given, and a second sharded model would reduce them with the "
                "wrong weights. Put them inside that one model, or freeze them for this window."
            )
        self._included |= dict.fromkeys(new)
        values = gradient_values(new) if rescaled else []
        # Zeros can stay, which saves a second set of gradients after `set_to_none=False`.
        if values and torch.nn.utils.get_total_norm(values, 1) != 0:
            scale = self._context.gradient_scale()
            for parameter in new:
                if parameter.grad is not None:
                    self._earlier.append((parameter, parameter.grad, scale))
                    parameter.grad = None

    @torch.no_grad()
    def close(self) -> None:
        """Add the earlier gradients back."""
        for parameter, earlier, scale in self._earlier:
            earlier.mul_(self._context.gradient_scale() / scale)
            parameter.grad = earlier if parameter.grad is None else parameter.grad.add_(earlier)
        self._earlier.clear()


class _Reduction:
    """Raises if the gradients are reduced otherwise than ``accumulate`` was told."""

    def __init__(
        self, module: nn.Module, ddp: DistributedDataParallel | None, *, reduces: bool
    ) -> None:
        self._ddp, self._ran_ddp, self._hook = ddp if reduces else None, False, None
        # A `training_step` runs inside DDP's forward pass, and `manual_backward` asks it to reduce.
        self._in_training_step = ddp is not None and torch_wrappers.running_ddp() is ddp
        if ddp is not None:
            self._hook = ddp.register_forward_pre_hook(self._note_ddp)
        elif dist.is_available() and dist.is_initialized():
            self._refuse_running_ddp()
            if any(isinstance(each, DistributedDataParallel) for each in module.modules()):
                _refuse_hidden_ddp()
            self._hook = module.register_forward_pre_hook(self._refuse_running_ddp)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Surrounds each backward pass."""
        ddp, ran_ddp, self._ran_ddp = self._ddp, self._ran_ddp, False
        if ddp is not None and not (ran_ddp or self._in_training_step):
            raise ValueError(
                "`loss_fn` did not call the DDP or Fabric wrapper that `accumulate` was given, so "
                "the gradients would not be reduced. Call the wrapper, not the module inside it."
            )
        if ddp is None or not (self._in_training_step and ddp.require_backward_grad_sync):
            yield
            return
        patches = Patches()
        patches.replace(ddp, "require_forward_param_sync", False)
        try:
            yield
        finally:  # `manual_backward` sets it again, and then it must stay
            if not (has_reduced := ddp.require_forward_param_sync):
                patches.restore()
        if not has_reduced:
            raise ValueError(
                "`backward` did not reduce the gradients. In a `training_step` it must call "
                "`self.manual_backward`. Leave `backward` out or, with a LossScaler, pass "
                "`backward=lambda loss: self.manual_backward(scaler.scale(loss))`."
            )

    def _note_ddp(self, *_: object) -> None:
        self._ran_ddp = True

    def _refuse_running_ddp(self, *_: object) -> None:
        if torch_wrappers.running_ddp() is not None:
            _refuse_hidden_ddp()


@contextmanager
def _expecting_backward(loss: Tensor) -> Iterator[None]:
    gradients: list[Tensor] = []
    with loss.register_hook(gradients.append) if loss.requires_grad else nullcontext():
        yield
    if not gradients:
        raise ValueError(
            "`backward` ran no backward pass from the loss. With a scaler, pass "
            "`backward=lambda loss: scaler.scale(loss).backward()`."
        )


def _refuse_hidden_ddp() -> NoReturn:
    raise ValueError(
        "DistributedDataParallel runs this model, but `accumulate` was not given that wrapper, and "
        "so cannot weigh the ranks. Pass the DDP or Fabric wrapper as `model` or, in a "
        "`training_step`, the LightningModule."
    )


def _check_window(micro_batches: Iterable[Batch], loss_fn: object, backward: object) -> list[Batch]:
    if isinstance(micro_batches, Mapping | str) or not isinstance(micro_batches, Iterable):
        kind = type(micro_batches).__name__
        raise TypeError(f"`micro_batches` must list the window's batches, got one {kind}.")
    for name, function in {"loss_fn": loss_fn, "backward": backward or callable}.items():
        if not callable(function):
            raise TypeError(f"`{name}` must be a function, got {function!r}.")
    if not (batches := list(micro_batches)):
        raise ValueError("`micro_batches` is empty. A window needs one micro-batch or more.")
    return batches


def _check_loss(output: Any, ddp: DistributedDataParallel | None) -> Tensor | None:
    if output is None and ddp is not None:
        raise ValueError(
            "`loss_fn` returned None, but DDP waits for every rank's backward pass. Return the "
            "loss, and give the batch a weight of 0."
        )
    loss = loss_in(output)
    if output is not None and (loss is None or loss.numel() != 1):
        raise TypeError(f"`loss_fn` must return a tensor of one element, got {output!r}.")
    return loss


def _default_backward(module: nn.Module) -> Callable[[Tensor], object]:
    trainer = torch_wrappers.trainer_of(module)
    in_training_step = trainer is not None and trainer.training
    backward: Callable[[Tensor], object] = (
        trainer.lightning_module.manual_backward if in_training_step else Tensor.backward
    )
    return backward
