"""One window in a plain loop, under Fabric or in manual optimization."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_efficient._compat import fsdp, torch_wrappers
from lightning_efficient._shared.context import StepContext, context_of, unwrap
from lightning_efficient._shared.gradients import accelerator_of, gradient_values
from lightning_efficient._shared.graph import leaves_of
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.accumulation.driver import WindowDriver
from lightning_efficient.accumulation.losses import checked_loss
from lightning_efficient.accumulation.passes import (
    Caller,
    DDPPasses,
    passes_of,
    refuse_static_graph,
)
from lightning_efficient.accumulation.reduction_check import ReductionCheck
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.sharded_reduction import ReduceScatter
from lightning_efficient.accumulation.splitting.cutting import CannotSplit, Split, copied
from lightning_efficient.accumulation.splitting.lasting import (
    LastingSplitter,
    code_of,
    splitter_for,
)
from lightning_efficient.accumulation.weights.weigher import Weigher, Weight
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
    micro_batch_size: int | Literal["auto"] | None = None,
    split: Split | None = None,
    exact: bool = True,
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
        micro_batch_size: Run each of the batches in parts of at most this many samples, for the
            gradient of the whole in less memory. "auto" halves the size whenever memory runs out.
            What is found out about ``loss_fn`` lasts as long as the model.
        split: ``split(batch, size)`` returns those parts, for a batch that is not made of tensors,
            arrays and lists with one row for each sample.
        exact: A split batch has the whole one's gradient, or is refused. False checks nothing, and
            lets each part count as a batch of its own.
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
    settings = Settings(weight, normalize, reduce_scatter, micro_batch_size, split, exact)
    weigher = _weigher_for(module, loss_fn, settings.weight)
    refuse_static_graph(ddp, len(batches), "accumulate")
    may_be_scaled = backward is not None
    backward = backward or _default_backward(module)
    (context := context_of(model)).refuse_join("`accumulate`")
    if context.look_for_sharding("accumulate") is not None and fsdp.held_gradients(module):
        raise ValueError(
            "FSDP2 still holds the gradients of a backward pass whose reduction was put off, and "
            "`accumulate` would weigh them too. Make that batch one of `micro_batches`."
        )
    gradients = _Gradients(module, context, is_split=settings.micro_batch_size is not None)
    window = Window(model, gradients.parameters, settings, may_be_scaled=may_be_scaled)
    device = accelerator_of(gradients.parameters())
    caller = Caller(gradients.include, partial(_run_backward, backward))
    passes = passes_of(model, window, device, caller)
    reducer = passes.reducer if isinstance(passes, DDPPasses) else None
    lasting = _splitter_for(model, loss_fn, settings)
    driver = WindowDriver(context, passes, weigher, lasting.splitter if lasting else None)
    own, length = len(batches), passes.agree_on_number(len(batches))
    batches += [copied(batches[-1]) for _ in range(length - own)]

    def step(batch: Batch) -> Any:
        if (output := loss_fn(batch)) is not None:
            checked_loss(output)
        elif reducer is not None:
            raise ValueError(
                "`loss_fn` returned None, but DDP waits for every rank's backward pass. Return the "
                "loss, and give the batch a weight of 0."
            )
        return output

    def forward(batch: Batch, *, is_last: bool) -> Tensor | None:
        with check.around_parts() if lasting else nullcontext():
            result = driver.forward(step, batch, length, is_last=is_last)
        if lasting:
            lasting.replay(result.logs)
            if is_last:
                check.expect(result.last_pass.loss)
        return result.last_pass.loss

    with ExitStack() as stack:
        stack.enter_context(closing(gradients)).begin(length)
        check = stack.enter_context(closing(ReductionCheck(model, reducer)))
        if lasting:
            stack.enter_context(lasting.serving(model, loss_fn, settings, gradients.parameters))
        stack.push(lambda failure, *_: window.reduction.discard() if failure else None)
        for index, batch in enumerate(batches):
            is_last = index == length - 1
            with nullcontext() if is_last else passes.without_reduction():
                with passes.filling() if index >= own else nullcontext():
                    loss = forward(batch, is_last=is_last)
                if gradients.reach_outside and context.world_size > 1 and not is_last:
                    # Another DDP wrapper may reduce on every pass, so all ranks need one divisor.
                    window.fix_guess(length)
                if loss is not None:
                    with _expecting_backward(loss), driver.backward(loss), check.around_backward():
                        if is_last:
                            gradients.close()
                        with torch.autocast(device.type, enabled=False):
                            backward(loss)
                del loss  # the next forward pass needs the memory
        driver.close()
    return window.mean_loss(device)


def _weigher_for(module: nn.Module, loss_fn: Callable[..., Any], weight: Weight) -> Weigher:
    """One that has seen this loss before knows whether it must watch its calls, which is slow."""
    if weight not in ("auto", "tokens"):
        return Weigher(weight)
    return _WEIGHERS.setdefault(module, {}).setdefault((weight, code_of(loss_fn)), Weigher(weight))


def _splitter_for(
    model: nn.Module, loss_fn: Callable[..., Any], settings: Settings
) -> LastingSplitter | None:
    if settings.micro_batch_size is None:
        return None
    (module, ddp), context = unwrap(model), context_of(model)
    refuse_static_graph(ddp, 2, "`micro_batch_size`")
    if settings.micro_batch_size == "auto" and context.sharding is not None:
        warnings.warn(
            "Under FSDP2, `micro_batch_size='auto'` cannot start a batch over, because the other "
            "ranks wait for this one. So `accumulate` runs each batch whole. Give a number.",
            stacklevel=3,
        )
        return None
    if settings.exact:
        context.require("Exact splitting")
    return splitter_for(module, loss_fn, settings)


class _Gradients:
    """The tensors that the window's gradients reach, and what they held before it.

    A change of divisor multiplies ``.grad``. It must reach a parameter outside the model, such as
    a loss's own, and must spare a gradient that was there before.
    """

    def __init__(self, module: nn.Module, context: StepContext, *, is_split: bool) -> None:
        self._module, is_sharded = module, context.sharding is not None
        own = named_parameters(module).values() if is_sharded else module.parameters()
        self._own = dict.fromkeys(own)
        self._context, self._is_split = context, is_split
        self.reach_outside = self._is_rescaled = False
        self._included: dict[Tensor, None] = {}
        self._earlier: list[tuple[Tensor, Tensor, float]] = []  # each with its loss scale
        context.set_aside = self._earlier

    def parameters(self) -> list[Tensor]:
        return list(self._included or self._own)

    def begin(self, length: int) -> None:
        """Start a window of so many micro-batches."""
        is_sharded = self._context.sharding is not None  # then each part is a pass of the window
        self._is_rescaled = length > 1 or (self._is_split and is_sharded)
        if self._is_split:  # now, since the parts hide `.grad` before they show a loss
            self._add([each for each in self._own if each.requires_grad or each.grad is not None])

    def include(self, loss: Tensor) -> list[Tensor]:
        """Note what a loss reaches, and return those that are new."""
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
        if outside and self._is_split and self._context.world_size > 1:
            raise CannotSplit(
                f"The loss trains {len(outside)} parameters outside the model that `accumulate` "
                "was given, and a second DDP wrapper would reduce them after each part. Put them "
                "inside that one model, freeze them for this window, or remove `micro_batch_size`."
            )
        self._add(new)
        return new

    def _add(self, new: list[Tensor]) -> None:
        self._included |= dict.fromkeys(new)
        values = gradient_values(new) if self._is_rescaled else []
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


def _run_backward(backward: Callable[[Tensor], object], loss: Tensor) -> Tensor:
    with _expecting_backward(loss) as gradients:
        backward(loss)
    return gradients[0].reshape(())


@contextmanager
def _expecting_backward(loss: Tensor) -> Iterator[list[Tensor]]:
    gradients: list[Tensor] = []
    with loss.register_hook(gradients.append) if loss.requires_grad else nullcontext():
        yield gradients
    if not gradients:
        raise ValueError(
            "`backward` ran no backward pass from the loss. With a scaler, pass "
            "`backward=lambda loss: scaler.scale(loss).backward()`."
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


def _default_backward(module: nn.Module) -> Callable[[Tensor], object]:
    trainer = torch_wrappers.trainer_of(module)
    in_training_step = trainer is not None and trainer.training
    backward: Callable[[Tensor], object] = (
        trainer.lightning_module.manual_backward if in_training_step else Tensor.backward
    )
    return backward
