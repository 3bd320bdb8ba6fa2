"""The Lightning callback that registers the hook, saves its state and logs it."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.requirements import require
from lightning_efficient._shared.arguments import check_flag
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.saved_state import check_format
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.compression.gradients.hook import register
from lightning_efficient.compression.gradients.replicas import NO_REPLICAS
from lightning_efficient.compression.gradients.saving import FORMAT_VERSION, OWNER
from lightning_efficient.compression.gradients.state import CompressionState
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.settings import Momentum, check_settings
from lightning_efficient.compression.timing import Timing
from lightning_efficient.compression.updates.handle import UpdateHandle
from lightning_efficient.compression.wire.codec import Encoding
from lightning_efficient.compression.wire.traffic import Traffic
from lightning_efficient.trainer import reporting, run
from lightning_efficient.trainer.namespaces import Callback, Charts, rank_zero_info, rank_zero_warn
from lightning_efficient.trainer.signals import defer_signals

_MIB = 2**20
_AFTER_BACKWARD = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
_ALWAYS_STEP = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_efficient"}


class GradientCompression(Callback):
    """Send only the gradient entries that reach a threshold; the rest wait in a residual.

    Args:
        threshold: A rule, a number (a fixed, absolute threshold), or None for the default rule.
        relative: Measure each entry against the running root mean square of its own gradient.
            None does so for the parameter groups that step like Adam, unless the threshold starts
            from a given number or only signs are sent.
        encoding: How a value is sent: "exponent" (the nearest power of two), "sign" (plus or
            minus the threshold), "bfloat16" or "float32". Rounding errors stay in the residual.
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

    Attributes:
        state: The hook's ``CompressionState`` once ``fit`` has started on several replicas.
    """

    _plain_function = "compress_gradients(model, optimizer)"
    _charts: ClassVar[Charts] = {
        "Compression": {
            "Times fewer bytes than dense": ["compression/ratio"],
            "Fraction of entries sent": ["compression/density"],
            "Threshold": ["compression/threshold"],
            "Residual norm": ["compression/residual_norm"],
            "Milliseconds a step": [
                "compression/wait_ms",
                "compression/compute_ms",
                "compression/dense_wait_ms",
            ],
        }
    }

    def __init__(
        self,
        threshold: ThresholdRule | float | None = None,
        *,
        relative: bool | None = None,
        encoding: Encoding = "exponent",
        warmup_steps: int = 0,
        residual_clip: float | None = None,
        momentum: Momentum = "auto",
        kernels: KernelName = "auto",
        max_norm: float | None = None,
        measure_link: bool = True,
        enable_summary: bool = True,
    ) -> None:
        self._enable_summary = check_flag("enable_summary", enable_summary)
        self._settings = check_settings(
            threshold,
            relative,
            encoding,
            warmup_steps,
            residual_clip,
            momentum,
            kernels,
            max_norm,
            measure_link,
        )
        self.state: CompressionState | None = None
        self._earlier: CompressionState | None = None
        self._saved: dict[str, Any] = {}
        self._trainer: Trainer | None = None
        self._module: weakref.ref[LightningModule] | None = None
        self._hooked = False
        self._patches = Patches()
        self._said: set[str] = set()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            run.refuse_duplicate(trainer, self)
            run.refuse_strategy(trainer, "GradientCompression")
            require("Gradient compression", trainer=trainer)
            defer_signals(trainer)
            self._trainer, self._saved = trainer, {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ddp = trainer.strategy.model
        if trainer.world_size == 1:
            self.state = None
            self._say_once("GradientCompression has nothing to do on a single device.")
            return
        # This also shows the hook a stock plugin's scaler.
        sharding = run.step_context(trainer).look_for_sharding("GradientCompression")
        if sharding is not None and sharding.replicate_group is None:
            self.state = None
            self._say_once(f"GradientCompression {NO_REPLICAS}")
            return
        if sharding is None and not isinstance(ddp, DistributedDataParallel):
            raise ValueError(
                "GradientCompression needs DistributedDataParallel, which "
                f"{type(trainer.strategy).__name__} does not use, or a model that `fully_shard` "
                "has spread over a (replicate, shard) mesh. Use `strategy='ddp'`."
            )
        _refuse_other_hook(trainer)
        earlier = self.state if self._module and self._module() is pl_module else None
        state = CompressionState(
            pl_module,
            **self._settings._asdict(),
            optimizer=trainer.optimizers,
            may_discard=_may_discard(trainer),
        )
        if isinstance(ddp, DistributedDataParallel):
            register(ddp, state)
        elif pl_module.automatic_optimization:  # Lightning holds back only DDP's reductions
            state.follow_windows(partial(lightning_loops.ends_window, trainer))
        self.state, self._module, self._hooked = state, weakref.ref(pl_module), True
        self._earlier = earlier
        if self._saved:
            self.load_state_dict(self._saved)
        if limit := trainer.gradient_clip_val:
            state.follow_clipping(0, limit, by_value=trainer.gradient_clip_algorithm == "value")
        self._patches.wrap(trainer.precision_plugin, "clip_gradients", self._clip_gradients)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reporting.begin_fit(trainer, self)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._continue_earlier_fit(trainer)
        # On every batch, because callbacks such as the learning-rate finder replace optimizers.
        if self.state is not None:
            self.state.watch(trainer.optimizers)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self.state is not None and pl_module.automatic_optimization:
            self.state.close_window()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.state is None:
            return
        if self.state.has_overflowed:
            _clear_unoptimized_gradients(trainer)
        if self.state.has_adjusted_betas:
            self._say_once(
                "GradientCompression(momentum='auto'): unsent gradients already act as momentum, "
                "so Adam's updates use a lower beta1 and, if needed, a higher beta2. The "
                "optimizer's own settings stay as they are. momentum='keep' turns this off."
            )
        if self.state.last_step is None or not reporting.is_reported(trainer):
            return
        # Of the latest clean step, so that a skip draws no spike.
        report_traffic(trainer, self.state.last_step, self.state)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # In the middle of a window DDP broadcasts nothing, and hooks may call the bare module.
        if self.state is not None:
            self.state.synchronize_buffers()

    on_train_epoch_end = on_validation_start

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.state is not None and self.state.sent_bytes:
            reporting.report_text(trainer, "compression/summary", self.state.summary())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reporting.end_fit(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unhook()

    def state_dict(self) -> dict[str, Any]:
        if self.state is None or self._trainer is None:
            return self._saved  # a single replica hands on the residual that it resumed with
        # After `fit`, a script may well save on one rank alone.
        synchronize = run.all_ranks_are_saving(self._trainer) and (
            self._hooked or self.state.all_ranks_call()
        )
        if synchronize:
            self._continue_earlier_fit(self._trainer)
        if not (synchronize or self.state.is_shared):
            rank_zero_warn(
                "This checkpoint is written without the other ranks, after an interruption or by "
                "one rank alone. It lacks their compression residuals: gradient that they had not "
                "yet sent. To keep those, call `trainer.save_checkpoint` on all ranks."
            )
        return self.state.state_dict(synchronize=synchronize)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format(OWNER, state_dict, FORMAT_VERSION)
        if self._hooked and self.state is not None:
            self.state.load_state_dict(state_dict)
            self._saved, self._earlier = {}, None
        else:  # Lightning loads callbacks before it builds the DDP model
            self._saved = state_dict

    def __repr__(self) -> str:
        settings = self._settings.describe()
        return f"GradientCompression({', '.join(map('='.join, settings.items()))})"

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be pickled, so a copy starts without the last run."""
        return self.__dict__ | {
            "state": None,
            "_earlier": None,
            "_trainer": None,
            "_module": None,
            "_patches": Patches(),
        }

    def _figures(self, trainer: Trainer) -> dict[str, float]:
        return traffic_figures(self.state)

    def _continue_earlier_fit(self, trainer: Trainer) -> None:
        """As late as possible, because any hook before may reset the weights."""
        earlier, self._earlier = self._earlier, None
        if self.state and earlier and trainer.ckpt_path is None:
            self.state.take_over(earlier)

    def _unhook(self) -> None:
        if self.state is not None and self._hooked:
            self.state.end_run()
            self.state = self._earlier or self.state  # after a fit without a batch
        self._patches.restore()
        self._hooked, self._earlier = False, None

    def _clip_gradients(
        self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        given = dict(zip(("clip_val", "gradient_clip_algorithm"), args, strict=False)) | kwargs
        if self.state and self._trainer and (limit := given.get("clip_val", 0)) > 0:
            by_value = given.get("gradient_clip_algorithm") == "value"
            for index, each in enumerate(self._trainer.optimizers):
                if each.param_groups is optimizer.param_groups:  # which may be inside a wrapper
                    self.state.follow_clipping(index, limit, by_value=by_value)
        original(optimizer, *args, **kwargs)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            rank_zero_info(message)


def report_traffic(
    trainer: Trainer, traffic: Traffic, source: CompressionState | UpdateHandle
) -> None:
    """Log the tags that both kinds of compression have."""
    scalars = {
        "compression/threshold": traffic.threshold,
        "compression/density": traffic.density,
        "compression/ratio": traffic.ratio,
        "compression/sent_mib": traffic.sent_bytes / _MIB,
        "compression/residual_norm": source.residual_norm(),
    }
    if timing := source.timing.latest:
        scalars |= {f"compression/{name}": ms for name, ms in _known_times(timing).items()}
    reporting.report(trainer, scalars)


def traffic_figures(source: CompressionState | UpdateHandle | None) -> dict[str, float]:
    """The part of the summary that both kinds of compression have."""
    if source is None or not source.dense_bytes:
        return {}
    figures = {"sent_mib": source.sent_bytes / _MIB, "dense_mib": source.dense_bytes / _MIB}
    figures["checkpoints_mib"] = source.checkpoint_bytes / _MIB
    figures["link_test_mib"] = source.timing.link_test_bytes / _MIB
    if mean := source.timing.mean:
        figures |= _known_times(mean) | {"settled_steps": source.timing.settled_steps}
    if (link := source.timing.link) and link.bytes_a_second:
        figures["link_mbit_per_s"] = 8e-6 * link.bytes_a_second
    return figures


def _known_times(timing: Timing) -> dict[str, float]:
    return {name: ms for name, ms in asdict(timing).items() if ms is not None}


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
