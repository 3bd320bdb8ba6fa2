"""What the two compression callbacks share: a handle for each ``fit``, its saves and its logs."""

import weakref
from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import Any, ClassVar, Generic, TypeVar

from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.requirements import Feature, require
from lightning_efficient._shared.arguments import check_flag
from lightning_efficient._shared.saved_state import check_format
from lightning_efficient.compression.handle import MIB, NO_REPLICAS, CompressionHandle
from lightning_efficient.compression.settings import CompressionSettings
from lightning_efficient.compression.timing import Timing
from lightning_efficient.trainer import reporting, run
from lightning_efficient.trainer.namespaces import Callback, Charts, rank_zero_info, rank_zero_warn
from lightning_efficient.trainer.signals import defer_signals

Handle = TypeVar("Handle", bound=CompressionHandle)


class CompressionCallback(Callback, ABC, Generic[Handle]):
    """Opens a handle for each ``fit`` on several replicas, and keeps it for a save afterwards."""

    _name: ClassVar[str]  # the public class's, even in a user's subclass
    _feature: ClassVar[Feature]
    _format_version: ClassVar[int]
    _settings: CompressionSettings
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

    def __init__(self, *, enable_summary: bool) -> None:
        self._enable_summary = check_flag("enable_summary", enable_summary)
        self._saved: dict[str, Any] = {}  # what was loaded while there was no handle to take it
        self._said: set[str] = set()
        self._handle: Handle | None = None
        self._earlier: Handle | None = None  # of the last fit, until this one continues it
        self._trainer: Trainer | None = None
        self._module: weakref.ref[LightningModule] | None = None
        self._patches, self._is_fitting = Patches(), False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            run.refuse_duplicate(trainer, self)
            run.refuse_strategy(trainer, self._name)
            require(self._feature, trainer=trainer)
            defer_signals(trainer)
            self._trainer, self._saved = trainer, {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if reason := self._reason_to_idle(trainer):
            self._handle = None
            self._say_once(f"{self._name} {reason}")
            return
        earlier = self._handle if self._module and self._module() is pl_module else None
        self._handle, self._earlier = self._open(trainer, pl_module), earlier
        self._module, self._is_fitting = weakref.ref(pl_module), True
        if self._saved:
            self.load_state_dict(self._saved)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reporting.begin_fit(trainer, self)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._handle is not None:
            # As late as possible, because any hook before may reset the weights.
            self._continue_earlier_fit(trainer)
            # On every batch, because callbacks such as the learning-rate finder replace optimizers.
            self._handle.watch(trainer.optimizers)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (handle := self._handle) is None:
            return
        self._after_batch(trainer, handle)
        if reporting.is_reported(trainer) and (traffic := handle.last_step):
            scalars = {
                "threshold": traffic.threshold,
                "density": traffic.density,
                "ratio": traffic.ratio,
                "sent_mib": traffic.sent_bytes / MIB,
                "residual_norm": handle.residual_norm(),
                **_known_times(handle.timing.latest),
            }
            reporting.report(trainer, {f"compression/{tag}": x for tag, x in scalars.items()})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._handle is not None and self._handle.dense_bytes:
            reporting.report_text(trainer, "compression/summary", self._handle.summary())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reporting.end_fit(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.restore()
        if self._handle is not None and self._is_fitting:
            self._handle.close()
            self._handle = self._earlier or self._handle  # after a fit without a batch
        self._is_fitting, self._earlier = False, None

    def state_dict(self) -> dict[str, Any]:
        if (handle := self._handle) is None or self._trainer is None:
            return self._saved  # a single replica hands on the residual that it resumed with
        # After `fit`, a script may well save on one rank alone.
        synchronize = run.all_ranks_are_saving(self._trainer) and (
            self._is_fitting or handle.all_ranks_call()
        )
        if not (synchronize or handle.is_shared):
            rank_zero_warn(
                "This checkpoint is written without the other ranks, after an interruption or by "
                "one rank alone. It lacks their compression residuals: what they had not yet sent. "
                "To keep those, call `trainer.save_checkpoint` on all ranks."
            )
        return self._state_of(self._trainer, handle, synchronize=synchronize)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format(self._name, state_dict, self._format_version)
        if self._is_fitting and self._handle is not None:
            self._handle.load_state_dict(state_dict)
            self._saved, self._earlier = {}, None
        else:  # Lightning loads callbacks before it builds the DDP model
            self._saved = state_dict

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(map('='.join, self._settings.describe().items()))})"

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be pickled, so a copy starts without the last run."""
        dropped = dict.fromkeys(("_handle", "_earlier", "_trainer", "_module"))
        return vars(self) | dropped | {"_patches": Patches(), "_is_fitting": False}

    @abstractmethod
    def _open(self, trainer: Trainer, pl_module: LightningModule) -> Handle:
        """Build this run's handle, and patch the Trainer through ``_patches``."""

    @abstractmethod
    def _after_batch(self, trainer: Trainer, handle: Handle) -> None:
        """Whatever a batch needs before its figures are logged."""

    @abstractmethod
    def _state_of(self, trainer: Trainer, handle: Handle, *, synchronize: bool) -> dict[str, Any]:
        """The handle's ``state_dict``."""

    def _reason_to_idle(self, trainer: Trainer) -> str | None:
        """Why there is nothing to compress, if so. Refuses a strategy that it cannot serve."""
        if trainer.world_size == 1:
            return "has nothing to do on a single device."
        # This also shows the handle a stock plugin's scaler.
        if sharding := run.step_context(trainer).look_for_sharding(self._name):
            return NO_REPLICAS if sharding.replicate_group is None else None
        if not isinstance(trainer.strategy.model, DistributedDataParallel):
            raise ValueError(
                f"{self._name} needs DistributedDataParallel, which "
                f"{type(trainer.strategy).__name__} does not use, or a model that `fully_shard` "
                "has spread over a (replicate, shard) mesh. Use `strategy='ddp'`."
            )
        return None

    def _continue_earlier_fit(self, trainer: Trainer) -> None:
        earlier, self._earlier = self._earlier, None
        if self._handle and earlier and trainer.ckpt_path is None:
            self._handle.take_over(earlier)

    def _figures(self, trainer: Trainer) -> dict[str, float]:
        if (handle := self._handle) is None or not handle.dense_bytes:
            return {}
        timing = handle.timing
        figures = {
            "sent_mib": handle.sent_bytes / MIB,
            "dense_mib": handle.dense_bytes / MIB,
            "checkpoints_mib": handle.checkpoint_bytes / MIB,
            "link_test_mib": timing.link_test_bytes / MIB,
        }
        if mean := timing.mean:
            figures |= _known_times(mean) | {"settled_steps": timing.settled_steps}
        if timing.link and timing.link.bytes_a_second:
            figures["link_mbit_per_s"] = 8e-6 * timing.link.bytes_a_second
        return figures

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            rank_zero_info(message)


def _known_times(timing: Timing | None) -> dict[str, float]:
    times = {} if timing is None else asdict(timing)
    return {name: ms for name, ms in times.items() if ms is not None}
