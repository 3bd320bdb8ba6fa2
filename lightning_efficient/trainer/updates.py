"""The Lightning callback for update compression: it knows when the weights are used."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer, callbacks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.requirements import require
from lightning_efficient._shared.arguments import check_flag
from lightning_efficient._shared.saved_state import check_format
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.settings import Momentum
from lightning_efficient.compression.updates.handle import UpdateHandle
from lightning_efficient.compression.updates.saving import FORMAT_VERSION, OWNER
from lightning_efficient.compression.updates.settings import SYNC_EVERY, check_update_settings
from lightning_efficient.compression.wire.codec import Encoding
from lightning_efficient.trainer import reporting, run
from lightning_efficient.trainer.compression import (
    GradientCompression,
    report_traffic,
    traffic_figures,
)
from lightning_efficient.trainer.namespaces import (
    Callback,
    Charts,
    is_instance,
    rank_zero_info,
    rank_zero_warn,
)
from lightning_efficient.trainer.signals import defer_signals


class UpdateCompression(Callback):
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

    Attributes:
        handle: The ``UpdateHandle`` once ``fit`` has started on several ranks.
    """

    _plain_function = "compress_updates(model, optimizer)"
    _charts: ClassVar[Charts] = GradientCompression._charts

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
        self._enable_summary = check_flag("enable_summary", enable_summary)
        self._settings = check_update_settings(
            threshold,
            sync_every,
            outer_lr,
            outer_momentum,
            overlap,
            encoding,
            momentum,
            kernels,
            measure_link,
        )
        self.handle: UpdateHandle | None = None
        self._earlier: UpdateHandle | None = None  # of the last fit, until this one continues it
        self._saved: dict[str, Any] = {}
        self._trainer: Trainer | None = None
        self._module: weakref.ref[LightningModule] | None = None
        self._patches = Patches()
        self._is_fitting = self._is_sharded = self._has_explained = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        run.refuse_duplicate(trainer, self)
        run.refuse_strategy(trainer, OWNER)
        require("Update compression", trainer=trainer)
        defer_signals(trainer)
        is_hooked = lightning_loops.has_strategy_comm_hook(trainer)
        if is_hooked or any(isinstance(each, GradientCompression) for each in _callbacks(trainer)):
            other = "`DDPStrategy(ddp_comm_hook=...)`" if is_hooked else "GradientCompression"
            raise ValueError(
                f"UpdateCompression sends no gradients, so {other} would do nothing beside it. "
                "Keep one of the two."
            )
        self._trainer, self._saved = trainer, {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This also shows the handle a stock plugin's scaler.
        sharding = run.step_context(trainer).look_for_sharding(OWNER)
        self._is_sharded = sharding is not None
        if trainer.world_size == 1 or (sharding and not sharding.replicate_group):
            self.handle = None
            where = "without replicas: see docs/sharding.md" if sharding else "on a single device"
            rank_zero_info(f"UpdateCompression has nothing to do {where}.")
            return
        if not (sharding or isinstance(trainer.strategy.model, DistributedDataParallel)):
            raise ValueError(
                "UpdateCompression needs DistributedDataParallel or `fully_shard`, and "
                f"{type(trainer.strategy).__name__} has applied neither. Use `strategy='ddp'`."
            )
        earlier = self.handle if self._module and self._module() is pl_module else None
        handle = UpdateHandle(pl_module, trainer.optimizers, self._settings)
        self.handle, self._module, self._is_fitting = handle, weakref.ref(pl_module), True
        if self._saved:
            self.load_state_dict(self._saved)
        else:  # a checkpoint or a hook may yet replace the weights
            self._earlier = earlier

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

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        earlier, self._earlier = self._earlier, None
        if self.handle and earlier and trainer.ckpt_path is None:
            self.handle.take_over(earlier)  # a second fit continues the first
        if self.handle:
            self.handle.begin()
        reporting.begin_fit(trainer, self)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # On every batch, because callbacks such as the learning-rate finder replace optimizers.
        if self.handle is not None:
            self.handle.watch(trainer.optimizers)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (handle := self.handle) is None:
            return
        if handle.adjusted_settings and not self._has_explained:
            self._has_explained = True
            rates = " and ".join(f"{rate:.3g}" for rate in dict.fromkeys(handle.outer_lrs))
            rank_zero_info(
                f"UpdateCompression(momentum='auto'): the ranks' mean update is multiplied by "
                f"{rates}, and unsent updates act as momentum, so each rank's own steps use other "
                f"values of {', '.join(handle.adjusted_settings)}. The optimizer's own settings "
                "stay as they are. momentum='keep' turns this off."
            )
        if reporting.is_reported(trainer) and (traffic := handle.last_step):
            report_traffic(trainer, traffic, handle)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.handle is not None and self.handle.dense_bytes:
            reporting.report_text(trainer, "compression/summary", self.handle.summary())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reporting.end_fit(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.restore()
        if self.handle is not None:
            self.handle.close()
        self._is_fitting = False

    def state_dict(self) -> dict[str, Any]:
        if self.handle is None or self._trainer is None:
            return self._saved  # a single device hands on the residual that it resumed with
        # After `fit`, a script may well save on one rank alone, unless that has only shards.
        synchronize = run.all_ranks_are_saving(self._trainer) and (
            self._is_fitting or self._is_sharded or self.handle.all_ranks_call()
        )
        if not synchronize and (self._is_sharded or not self.handle.is_shared):
            rank_zero_warn(
                "This checkpoint is written without the other ranks, after an interruption or by "
                "one rank alone. It holds the shared weights, but lacks the updates that those "
                "ranks had not yet sent. To keep them, call `trainer.save_checkpoint` on all ranks."
            )
        # A step scheduler waits after a skip, and so may differ between ranks.
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return self.handle.state_dict(synchronize=synchronize, adopted=schedulers)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format(OWNER, state_dict, FORMAT_VERSION)
        if self._is_fitting and self.handle is not None:
            self.handle.load_state_dict(state_dict)
            self._saved = {}
        else:  # Lightning loads callbacks before it builds the DDP model
            self._saved = state_dict

    def __repr__(self) -> str:
        return f"UpdateCompression({', '.join(map('='.join, self._settings.describe().items()))})"

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be pickled, so a copy starts without the last run."""
        dropped = dict.fromkeys(("handle", "_earlier", "_trainer", "_module"))
        return self.__dict__ | dropped | {"_is_fitting": False, "_patches": Patches()}

    def _share_state(self, trainer: Trainer) -> None:
        if self.handle is not None:
            self._synchronized(lambda: None)

    def _figures(self, trainer: Trainer) -> dict[str, float]:
        return traffic_figures(self.handle)

    def _synchronized(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self.handle is not None
        assert self._trainer is not None
        averagers = filter(_averages_weights, _callbacks(self._trainer))
        held = (value for callback in averagers for value in vars(callback).values())
        self.handle.synchronize(*(value for value in held if isinstance(value, nn.Module)))
        return original(*args, **kwargs)

    def _showing_shared(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self.handle is not None
        with self.handle.shared_weights():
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
