"""The Lightning callback for update compression: it knows when the weights are used."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer, callbacks
from torch import nn

from lightning_efficient._compat import lightning_loops
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.settings import SYNC_EVERY, Momentum, UpdateSettings
from lightning_efficient.compression.updates.handle import UpdateHandle
from lightning_efficient.compression.updates.saving import FORMAT_VERSION, OWNER
from lightning_efficient.compression.wire.codec import Encoding
from lightning_efficient.trainer import run
from lightning_efficient.trainer.compression import CompressionCallback
from lightning_efficient.trainer.gradients import GradientCompression
from lightning_efficient.trainer.namespaces import is_instance, rank_zero_info


class UpdateCompression(CompressionCallback[UpdateHandle]):
    """Let each rank step alone, and exchange the largest weight changes every few steps.

    Args:
        threshold: A rule, a number (a fixed threshold on a weight's change), or None for a density
            that suits the number of ranks.
        sync_every: Optimizer steps between exchanges.
        outer_lr: The factor on the ranks' mean update. None follows the number of ranks, the
            density and the optimizer.
        outer_momentum: Nesterov momentum on that update, for 4 more bytes a parameter.
        overlap: Let an exchange travel while the next two steps compute, or so many as you give.
        encoding: How a value is sent: "exponent" (the nearest power of two), "sign" (plus or
            minus the threshold), "bfloat16" or "float32". Rounding errors stay with the rank.
        momentum: "auto" lowers the optimizer's learning rate and momentum to suit the outer rate,
            during each update only. "keep" never touches an optimizer.
        kernels: "triton" (GPUs), "numba" (CPUs), "torch" (any device), or "auto" for the fastest.
        measure_link: Time a few all-reduces before training, to estimate what dense DDP would
            wait. False spares their bytes, and gives no estimate and no verdict.
        enable_summary: False, on any piece, neither prints nor logs the summary of ``fit``.
    """

    _plain_function = "compress_updates(model, optimizer)"
    _name, _feature, _format_version = OWNER, "Update compression", FORMAT_VERSION
    _settings: UpdateSettings

    def __init__(
        self,
        threshold: ThresholdRule | float | None = None,
        *,
        sync_every: int = SYNC_EVERY,
        outer_lr: float | None = None,
        outer_momentum: float = 0.0,
        overlap: bool | int = True,
        encoding: Encoding = "exponent",
        momentum: Momentum = "auto",
        kernels: KernelName = "auto",
        measure_link: bool = True,
        enable_summary: bool = True,
    ) -> None:
        super().__init__(enable_summary=enable_summary)
        self._settings = UpdateSettings.from_arguments(locals())
        self._has_explained = False

    @property
    def handle(self) -> UpdateHandle | None:
        """The run's ``UpdateHandle``, once ``fit`` has started on several replicas."""
        return self._handle

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        is_hooked = lightning_loops.has_strategy_comm_hook(trainer)
        others = (each for each in _callbacks(trainer) if isinstance(each, GradientCompression))
        if is_hooked or not all(each._is_optional for each in others):
            other = "`DDPStrategy(ddp_comm_hook=...)`" if is_hooked else "GradientCompression"
            raise ValueError(
                f"UpdateCompression sends no gradients, so {other} would do nothing beside it. "
                "Keep one of the two."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._handle is not None:
            self._continue_earlier_fit(trainer)
            self._handle.begin()
        super().on_train_start(trainer, pl_module)

    def _open(self, trainer: Trainer, pl_module: LightningModule) -> UpdateHandle:
        handle = UpdateHandle(pl_module, trainer.optimizers, self._settings)
        wrap = self._patches.wrap
        wrap(trainer.strategy, "optimizer_step", handle.counting_step)
        wrap(trainer, "save_checkpoint", self._save)
        wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._synchronized)
        wrap(trainer.fit_loop, "on_run_end", self._synchronized)
        for callback in _callbacks(trainer):
            if is_instance(callback, callbacks.StochasticWeightAveraging):
                wrap(callback, "on_train_epoch_start", self._synchronized)
            elif is_instance(callback, callbacks.ModelPruning):
                wrap(callback, "on_train_epoch_end", self._synchronized)
            elif _averages_weights(callback):
                wrap(callback, "on_train_batch_end", self._showing_shared)
                wrap(callback, "on_train_epoch_end", self._showing_shared)
        return handle

    def _after_batch(self, trainer: Trainer, handle: UpdateHandle) -> None:
        if handle.adjusted_settings and not self._has_explained:
            self._has_explained = True
            rates = " and ".join(f"{rate:.3g}" for rate in dict.fromkeys(handle.outer_lrs))
            rank_zero_info(
                f"UpdateCompression(momentum='auto'): the ranks' mean update is multiplied by "
                f"{rates}, and unsent updates act as momentum, so each rank's own steps use other "
                f"values of {', '.join(handle.adjusted_settings)}. The optimizer's own settings "
                "stay as they are. momentum='keep' turns this off."
            )

    def _state_of(
        self, trainer: Trainer, handle: UpdateHandle, *, synchronize: bool
    ) -> dict[str, Any]:
        # A step scheduler waits after a skip, and so may differ between ranks.
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return handle.state_dict(synchronize=synchronize, adopted=schedulers)

    def _share_state(self, trainer: Trainer) -> None:
        if self._handle is not None:
            self._synchronized(lambda: None)

    def _synchronized(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._handle is not None
        assert self._trainer is not None
        averagers = filter(_averages_weights, _callbacks(self._trainer))
        held = (value for callback in averagers for value in vars(callback).values())
        self._handle.synchronize(*(value for value in held if isinstance(value, nn.Module)))
        return original(*args, **kwargs)

    def _showing_shared(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._handle is not None
        with self._handle.shared_weights():
            return original(*args, **kwargs)

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._trainer is not None
        if not run.all_ranks_are_saving(self._trainer):
            return self._showing_shared(original, *args, **kwargs)
        # The other pieces then save as under dense DDP: one state that stands for all ranks.
        with run.step_context(self._trainer).together():
            return self._synchronized(original, *args, **kwargs)


def _callbacks(trainer: Trainer) -> list[Any]:
    return list(trainer.callbacks)  # type: ignore[attr-defined]


def _averages_weights(callback: object) -> bool:
    kinds = ("StochasticWeightAveraging", "WeightAveraging")  # older Lightnings lack the second
    return is_instance(callback, *filter(None, (getattr(callbacks, kind, None) for kind in kinds)))
