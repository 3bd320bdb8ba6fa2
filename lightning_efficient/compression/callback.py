"""The Lightning callback that registers the hook, saves its state and logs it."""

import weakref
from typing import Any, ClassVar, get_args

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient import _private, _step
from lightning_efficient._arguments import check_choice
from lightning_efficient._format import check_format
from lightning_efficient._gradients import optimized_parameters
from lightning_efficient.compression.codec import Encoding
from lightning_efficient.compression.discards import DiscardGuard
from lightning_efficient.compression.hook import threshold_hook
from lightning_efficient.compression.momentum import Momentum
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.settings import check_settings
from lightning_efficient.compression.state import FORMAT_VERSION, CompressionState

_MIB = 2**20


class GradientCompression(Callback):
    """Send only the gradient entries that reach a threshold; the rest wait in a residual.

    Args:
        threshold: A rule, a number (a fixed, absolute threshold), or None for the default rule.
        relative: Measure each entry against the running root mean square of its own gradient.
            None does so for optimizers like Adam, unless the threshold starts from a given number
            or only signs are sent.
        encoding: How a value is sent: "exponent" (the nearest power of two), "sign" (plus or
            minus the threshold), "bfloat16" or "float32". Rounding errors stay in the residual.
        warmup_steps: How many steps to send uncompressed first.
        residual_clip: Bound the residual to this many thresholds, dropping the excess.
        momentum: "auto" adjusts the betas of Adam and AdamW to the residual's delay, during each
            update only. "keep" never touches an optimizer.

    Attributes:
        state: The hook's ``CompressionState`` once ``fit`` has started on several ranks.
    """

    _charts: ClassVar[_step.Charts] = {
        "Compression": {
            "Times fewer bytes than dense": ["compression/ratio"],
            "Fraction of entries sent": ["compression/density"],
            "Threshold": ["compression/threshold"],
            "Residual norm": ["compression/residual_norm"],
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
    ) -> None:
        self._settings = check_settings(threshold, relative, encoding, warmup_steps, residual_clip)
        self._momentum = check_choice("momentum", momentum, get_args(Momentum))
        self.state: CompressionState | None = None
        self._saved: dict[str, Any] = {}
        self._trainer: Trainer | None = None
        self._module: weakref.ref[LightningModule] | None = None
        self._hooked = False
        self._guard: DiscardGuard | None = None
        self._said: set[str] = set()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            _step.refuse_duplicate(trainer, self)
            _step.refuse_sharding(trainer, "GradientCompression")
            self._trainer, self._saved = trainer, {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ddp = trainer.strategy.model
        if trainer.world_size == 1:
            self.state = None
            self._say_once("GradientCompression has nothing to do on a single device.")
            return
        if not isinstance(ddp, DistributedDataParallel):
            raise ValueError(
                "GradientCompression needs DistributedDataParallel, which "
                f"{type(trainer.strategy).__name__} does not use. Use `strategy='ddp'`."
            )
        _refuse_other_hook(trainer)
        earlier = self.state if self._module and self._module() is pl_module else None
        settings = self._settings.suited_to(trainer.optimizers)
        state = CompressionState(ddp, **settings._asdict(), scaler=_TrainerScaler(trainer))
        try:
            ddp.register_comm_hook(state, threshold_hook)
        except RuntimeError as error:
            state.detach()
            raise ValueError(
                "GradientCompression needs DDP's only communication hook, but another is already "
                "registered. Remove one of them."
            ) from error
        self.state, self._module, self._hooked = state, weakref.ref(pl_module), True
        if self._saved:
            self.load_state_dict(self._saved)
        elif earlier and trainer.ckpt_path is None and earlier.ledger.shapes == state.ledger.shapes:
            state.load_state_dict(earlier.state_dict())  # a second fit continues the first
        if not pl_module.automatic_optimization:
            self._guard = DiscardGuard(trainer.optimizers, state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _step.report_layout(trainer, self)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # On every batch, because callbacks such as the learning-rate finder replace optimizers.
        if self.state is not None and self._momentum == "auto":
            for optimizer in trainer.optimizers:
                self.state.betas.watch(optimizer)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._guard is not None:
            self._guard.before_backward()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._guard is not None:
            self._guard.stepped(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.state is None:
            return
        if self.state.non_finite_parameters:
            _clear_unoptimized_gradients(trainer)
        if self.state.betas.has_adjusted:
            self._say_once(
                "GradientCompression(momentum='auto'): unsent gradients already act as momentum, "
                "so Adam's updates use a lower beta1 and, if needed, a higher beta2. The "
                "optimizer's own settings stay as they are. momentum='keep' turns this off."
            )
        if self.state.last_step is None or not _step.is_reported(trainer):
            return
        traffic = self.state.last_step  # of the latest clean step, so a skip draws no spike
        scalars = {
            "compression/threshold": traffic.threshold,
            "compression/density": traffic.density,
            "compression/ratio": traffic.ratio,
            "compression/sent_mib": traffic.sent_bytes / _MIB,
            "compression/residual_norm": self.state.residual_norm(),
        }
        _step.report(trainer, scalars)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.state is not None and self.state.sent_bytes:
            _step.report_text(trainer, "compression/summary", self.state.summary())

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._unhook()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unhook()

    def state_dict(self) -> dict[str, Any]:
        if self.state is None or self._trainer is None:
            return self._saved  # a single device hands on the residual that it resumed with
        synchronize = _step.all_ranks_are_saving(self._trainer)
        if not synchronize:
            rank_zero_warn(
                "This checkpoint is written after an interruption, when other ranks may be gone. "
                "It lacks their compression residuals: gradient that they had not yet sent."
            )
        return self.state.state_dict(synchronize=synchronize)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format("GradientCompression", state_dict, FORMAT_VERSION)
        if self._hooked and self.state is not None:
            self.state.load_state_dict(state_dict)
            self._saved = {}
        else:  # Lightning loads callbacks before it builds the DDP model
            self._saved = state_dict

    def __repr__(self) -> str:
        settings = self._settings.describe() | {"momentum": repr(self._momentum)}
        return f"GradientCompression({', '.join(map('='.join, settings.items()))})"

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be pickled, so a copy starts without the last run."""
        return self.__dict__ | {"state": None, "_trainer": None, "_module": None}

    def _unhook(self) -> None:
        if self.state is not None:
            self.state.detach()
        self._guard, self._hooked = None, False

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            rank_zero_info(message)


class _TrainerScaler:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def get_scale(self) -> float:
        return _step.loss_scale(self._trainer)


def _clear_unoptimized_gradients(trainer: Trainer) -> None:
    """No ``zero_grad`` reaches these, so one step's NaN would spoil every later step."""
    optimized = {id(p) for optimizer in trainer.optimizers for p in optimized_parameters(optimizer)}
    for parameter in trainer.lightning_module.parameters():
        if id(parameter) not in optimized:
            parameter.grad = None


def _refuse_other_hook(trainer: Trainer) -> None:
    # Lightning registers this one on CUDA only. Refuse it everywhere, so that a script that is
    # tried on CPUs does not first fail on the cluster.
    if _private.has_strategy_comm_hook(trainer):
        raise ValueError(
            "GradientCompression needs DDP's only communication hook, but "
            "`DDPStrategy(ddp_comm_hook=...)` sets another. Remove one of them."
        )
