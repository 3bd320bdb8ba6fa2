"""The Lightning callback for gradient compression: it registers the hook, and follows clipping."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._compat import lightning_loops
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.compression.gradients.hook import register
from lightning_efficient.compression.gradients.saving import FORMAT_VERSION, OWNER
from lightning_efficient.compression.gradients.state import CompressionState
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.levels import Level
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.settings import GradientSettings, Momentum
from lightning_efficient.compression.wire.codec import Encoding
from lightning_efficient.trainer.compression import CompressionCallback

_AFTER_BACKWARD = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
_ALWAYS_STEP = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_efficient"}


class GradientCompression(CompressionCallback[CompressionState]):
    """Send gradients in fewer bytes. What a rank does not send now waits in its residual.

    Args:
        threshold: A rule, a number (a fixed, absolute threshold), or None for the default rule.
        level: "sparse" sends the entries that reach a threshold, "quantized" all in four bits, and
            "dense" all as they are. "auto" takes the mildest that hides the wait on this link.
            None is sparse with Adam or SGD and one loss, or if a setting of that level is given
            (``threshold``, ``relative``, ``encoding``, ``residual_clip``), and otherwise quantized.
        relative: Measure each entry against the running root mean square of its own gradient.
            None does so for the parameter groups that step like Adam, unless the threshold starts
            from a given number or only signs are sent.
        encoding: How a value is sent: None or "exponent" (the nearest power of two), "sign" (plus
            or minus the threshold), "bfloat16" or "float32". Rounding errors stay in the residual.
        warmup_steps: How many steps to send uncompressed first.
        residual_clip: Bound the residual to this many thresholds, dropping the excess.
        momentum: "auto" adjusts the betas of Adam to the residual's delay, during each update
            only. "keep" never touches an optimizer.
        kernels: "triton" (GPUs), "numba" (CPUs), "torch" (any device), or "auto" for the fastest.
        max_norm: The norm to which you clip gradients, if you do so past Lightning's
            ``gradient_clip_val`` and ``clip_gradients``. A rank clips its own spikes to suit.
        measure_link: Time a few all-reduces before training, to estimate what dense DDP would
            wait. False spares their bytes, and gives no estimate and no verdict.
        enable_summary: False, on any piece, neither prints nor logs the summary of ``fit``.
    """

    _plain_function = "compress_gradients(model, optimizer)"
    _name, _feature, _format_version = OWNER, "Gradient compression", FORMAT_VERSION

    def __init__(
        self,
        threshold: ThresholdRule | float | None = None,
        *,
        level: Level | Literal["auto"] | None = None,
        relative: bool | None = None,
        encoding: Encoding | None = None,
        warmup_steps: int = 0,
        residual_clip: float | None = None,
        momentum: Momentum = "auto",
        kernels: KernelName = "auto",
        max_norm: float | None = None,
        measure_link: bool = True,
        enable_summary: bool = True,
    ) -> None:
        super().__init__(enable_summary=enable_summary)
        self._settings = GradientSettings.from_arguments(given := locals())
        self._arguments = {name: given[name] for name in vars(self._settings)}

    @property
    def state(self) -> CompressionState | None:
        """The hook's state, once ``fit`` has started on several replicas."""
        return self._handle

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._handle is not None and pl_module.automatic_optimization:
            self._handle.close_window()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # In the middle of a window DDP broadcasts nothing, and hooks may call the bare module.
        if self._handle is not None:
            self._handle.synchronize_buffers()

    on_train_epoch_end = on_validation_start

    def _open(self, trainer: Trainer, pl_module: LightningModule) -> CompressionState:
        _refuse_other_hook(trainer)
        state = CompressionState(
            pl_module,
            **self._arguments,
            optimizer=trainer.optimizers,
            may_discard=_may_discard(trainer),
        )
        if isinstance(ddp := trainer.strategy.model, DistributedDataParallel):
            register(ddp, state)
        elif pl_module.automatic_optimization:  # Lightning holds back only DDP's reductions
            state.follow_windows(partial(lightning_loops.ends_window, trainer))
        if limit := trainer.gradient_clip_val:
            state.follow_clipping(0, limit, by_value=trainer.gradient_clip_algorithm == "value")
        self._patches.wrap(trainer.precision_plugin, "clip_gradients", self._clip_gradients)
        return state

    def _after_batch(self, trainer: Trainer, handle: CompressionState) -> None:
        if handle.has_overflowed:
            _clear_unoptimized_gradients(trainer)
        if handle.level == "quantized" and self._arguments["level"] is None and handle.steps > 2:
            self._say_once(
                "GradientCompression sends every entry in four bits, since sparse gradients are "
                "known to train well only with Adam or SGD and one loss. level='sparse' sends less."
            )
        if handle.has_adjusted_betas:
            self._say_once(
                "GradientCompression(momentum='auto'): unsent gradients already act as momentum, "
                "so Adam's updates use a lower beta1 and, if needed, a higher beta2. The "
                "optimizer's own settings stay as they are. momentum='keep' turns this off."
            )

    def _state_of(
        self, trainer: Trainer, handle: CompressionState, *, synchronize: bool
    ) -> dict[str, Any]:
        if synchronize:
            self._continue_earlier_fit(trainer)
        return handle.state_dict(synchronize=synchronize)

    def _clip_gradients(
        self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        given = dict(zip(("clip_val", "gradient_clip_algorithm"), args, strict=False)) | kwargs
        if self._handle and self._trainer and (limit := given.get("clip_val", 0)) > 0:
            by_value = given.get("gradient_clip_algorithm") == "value"
            for index, each in enumerate(self._trainer.optimizers):
                if each.param_groups is optimizer.param_groups:  # which may be inside a wrapper
                    self._handle.follow_clipping(index, limit, by_value=by_value)
        original(optimizer, *args, **kwargs)


def _may_discard(trainer: Trainer) -> bool:
    """Whether code of the user's runs between a backward pass and its step."""
    module = trainer.lightning_module
    owners = module, trainer.precision_plugin, *trainer.callbacks  # type: ignore[attr-defined]
    hooks = (getattr(owner, name, None) for owner in owners for name in _AFTER_BACKWARD)
    sources = (getattr(inspect.unwrap(hook), "__module__", "") for hook in hooks if hook)
    packages = {str(source).partition(".")[0] for source in sources}
    return not (module.automatic_optimization and packages <= _ALWAYS_STEP)


def _clear_unoptimized_gradients(trainer: Trainer) -> None:
    """No ``zero_grad`` reaches these, so one step's NaN would reach every later step."""
    optimized = {id(p) for optimizer in trainer.optimizers for p in optimized_parameters(optimizer)}
    for parameter in named_parameters(trainer.lightning_module).values():
        if id(parameter) not in optimized:
            parameter.grad = None


def _refuse_other_hook(trainer: Trainer) -> None:
    # Lightning registers this one on CUDA only. Refuse it everywhere, so that a script that is
    # tried on CPUs does not first fail on the cluster.
    if lightning_loops.has_strategy_comm_hook(trainer):
        raise ValueError(
            "GradientCompression needs DDP's only communication hook, but "
            "`DDPStrategy(ddp_comm_hook=...)` sets another. Remove one of them."
        )
