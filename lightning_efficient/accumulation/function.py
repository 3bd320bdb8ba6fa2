"""One window in a plain loop, under Fabric or in manual optimization."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import fsdp, torch_wrappers
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import StepContext, context_of, unwrap
from lightning_efficient._shared.gradients import accelerator_of, gradient_values
from lightning_efficient._shared.peers import world_group
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.accumulation.driver import WindowDriver
from lightning_efficient.accumulation.graph import checked_loss, leaves_of
from lightning_efficient.accumulation.passes import DDPPasses, passes_of, refuse_static_graph
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.sharded_reduction import ReduceScatter
from lightning_efficient.accumulation.splitting.cutting import copied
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
    settings = Settings(weight, normalize, reduce_scatter)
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
    gradients = _Gradients(module, context)
    window = Window(model, gradients.parameters, settings, may_be_scaled=may_be_scaled)
    passes = passes_of(model, window, device := accelerator_of(gradients.parameters()))
    driver = WindowDriver(context, passes, weigher, None)
    reducer = passes.reducer if isinstance(passes, DDPPasses) else None
    own, length = len(batches), passes.agree_on_number(len(batches))
    batches += [copied(batches[-1]) for _ in range(length - own)]

    def step(batch: Batch) -> Any:
        if (output := loss_fn(batch)) is not None:
            gradients.include(checked_loss(output), rescaled=length > 1)
        elif reducer is not None:
            raise ValueError(
                "`loss_fn` returned None, but DDP waits for every rank's backward pass. Return the "
                "loss, and give the batch a weight of 0."
            )
        return output

    with ExitStack() as stack:
        stack.enter_context(closing(gradients))
        check = stack.enter_context(closing(_ReductionCheck(model, reducer)))
        stack.push(lambda failure, *_: window.reduction.discard() if failure else None)
        for index, batch in enumerate(batches):
            is_last, is_filler = index == length - 1, index >= own
            with nullcontext() if is_last else passes.without_reduction():
                result = driver.forward(step, batch, length, is_last=is_last, is_filler=is_filler)
                loss = result.last_pass.loss
                if result.output is None and loss is not None:
                    gradients.include(loss, rescaled=length > 1)
                if gradients.reach_outside and context.world_size > 1 and not is_last:
                    # Another DDP wrapper may reduce on every pass, so all ranks need one divisor.
                    window.fix_guess(length)
                if loss is not None:
                    with _expecting_backward(loss), driver.backward(loss), check.around_backward():
                        if is_last:
                            gradients.close()
                        with torch.autocast(device.type, enabled=False):
                            backward(loss)
                del result, loss  # the next forward pass needs the memory
        driver.close()
    return window.mean_loss(device)


def _weigher_for(module: nn.Module, loss_fn: Callable[..., Any], weight: Weight) -> Weigher:
    """One that has seen this loss before knows whether it must watch its calls, which is slow."""
    if weight not in ("auto", "tokens"):
        return Weigher(weight)
    function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
    key = weight, getattr(function, "__code__", type(function))
    return _WEIGHERS.setdefault(module, {}).setdefault(key, Weigher(weight))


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


class _ReductionCheck:
    """Raises if the gradients are reduced otherwise than ``accumulate`` was told."""

    def __init__(self, model: nn.Module, reducer: DistributedDataParallel | None) -> None:
        module, ddp = unwrap(model)
        self._ddp, self._ran_ddp, self._hook = reducer, False, None
        # A `training_step` runs inside DDP's forward pass, and `manual_backward` asks it to reduce.
        self._in_training_step = ddp is not None and torch_wrappers.running_ddp() is ddp
        if ddp is not None:
            self._hook = ddp.register_forward_pre_hook(self._note_ddp)
        elif world_group() is not None:
            self._refuse_running_ddp()
            if any(isinstance(each, DistributedDataParallel) for each in module.modules()):
                _refuse_hidden_ddp()
            self._hook = module.register_forward_pre_hook(self._refuse_running_ddp)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    @contextmanager
    def around_backward(self) -> Iterator[None]:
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


def _default_backward(module: nn.Module) -> Callable[[Tensor], object]:
    trainer = torch_wrappers.trainer_of(module)
    in_training_step = trainer is not None and trainer.training
    backward: Callable[[Tensor], object] = (
        trainer.lightning_module.manual_backward if in_training_step else Tensor.backward
    )
    return backward
