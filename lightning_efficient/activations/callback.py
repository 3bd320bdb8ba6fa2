"""The Lightning callback."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_efficient import _private, _step
from lightning_efficient._arguments import check_flag
from lightning_efficient.activations.blocks import check_modules, choose_blocks
from lightning_efficient.activations.budget import MIB, parse_budget
from lightning_efficient.activations.extent import Extent, extent_of
from lightning_efficient.activations.plan import Plan, make_plan
from lightning_efficient.activations.sandbox import probe_step
from lightning_efficient.activations.structures import map_leaves
from lightning_efficient.activations.wrap import CheckpointHandle


class ActivationCheckpointing(Callback):
    """Recompute activations during the backward pass, to train in less memory.

    Gradients, buffers, random state and checkpoints are those of the unwrapped model, which is
    restored when ``fit`` ends.

    Args:
        modules: Module classes and name globs. None finds the repeated blocks.
        memory_budget: The most that a step may allocate for activations and gradients: bytes, a
            size such as "6GiB", or a share such as "50%" of the peak without checkpointing. The
            cheapest recomputation that fits is found by rehearsing ``training_step`` on the first
            batch and on each larger one. None recomputes every block in full.
        measure: Rehearse without a budget too, to fill in the plan's peaks.

    Attributes:
        plan: The plan in force, which prints as a table. None until there is one.
    """

    _charts: ClassVar[_step.Charts] = {
        "Activations": {
            "Peak (MiB)": ("activations/predicted_peak_mib", "activations/measured_peak_mib"),
            "Checkpointed modules": ("activations/checkpointed_modules",),
        }
    }

    def __init__(
        self,
        modules: str | type[nn.Module] | Sequence[str | type[nn.Module]] | None = None,
        *,
        memory_budget: int | float | str | None = None,
        measure: bool = False,
    ) -> None:
        self.plan: Plan | None = None
        self._selectors = check_modules(modules)
        self._budget = None if memory_budget is None else parse_budget(memory_budget)
        self._rehearses = check_flag("measure", measure) or self._budget is not None
        self._handle = CheckpointHandle({})
        self._strategy: Strategy | None = None
        self._plans: list[tuple[Extent, Plan]] = []
        self._parameters: list[nn.Parameter] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        _step.refuse_sharding(trainer, type(self).__name__)
        _step.refuse_duplicate(trainer, self)
        if self._rehearses:
            _check_step_can_be_rehearsed(pl_module)
        # The Tuner trains before `on_fit_start`, and needs the memory no less.
        if not is_overridden("configure_model", pl_module):
            self._wrap(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._wrap(pl_module)
        if not self._rehearses:
            self.plan = Plan.recompute_all(self._handle.forwards)
            return
        self.plan, self._parameters = None, list(pl_module.parameters())
        if any(map(is_lazy, self._parameters)):
            raise ValueError(
                "ActivationCheckpointing cannot plan for lazy modules that are not initialized. "
                "Run one forward pass before `fit`."
            )
        # The step may rely on what the module or a later callback does in `on_train_batch_start`.
        # Only the strategy's hook of that name comes after them all.
        self._strategy = trainer.strategy
        hook = functools.partial(self._plan_batch, trainer, trainer.strategy.on_train_batch_start)
        vars(trainer.strategy)["on_train_batch_start"] = hook

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _step.report_layout(trainer, self)
        if not self._rehearses:
            _step.report_text(trainer, "activations/plan", str(self.plan))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.plan is None or not _step.is_reported(trainer):
            return
        scalars: dict[str, float] = {"checkpointed_modules": len(self.plan.checkpointed_modules)}
        if self.plan.predicted_peak is not None and self.plan.measured_peak is not None:
            scalars["predicted_peak_mib"] = self.plan.predicted_peak / MIB
            scalars["measured_peak_mib"] = self.plan.measured_peak / MIB
        _step.report(trainer, {f"activations/{tag}": value for tag, value in scalars.items()})

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._unwrap()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._unwrap()

    def _plan_batch(
        self,
        trainer: Trainer,
        strategy_hook: Callable[[Any, int], None],
        batch: Any,
        batch_idx: int,
    ) -> None:
        strategy_hook(batch, batch_idx)
        pl_module, extent = trainer.lightning_module, extent_of(batch)
        # Unfreezing a layer makes a step larger, just as more samples do.
        extent.update(id(parameter) for parameter in self._parameters if parameter.requires_grad)
        plan = next((plan for covered, plan in reversed(self._plans) if extent <= covered), None)
        if plan is None:
            probe = functools.partial(_rehearse, trainer, pl_module, batch, batch_idx)
            plan = make_plan(probe, self._handle.forwards, self._budget, pl_module.device)
            if plan is not None:
                self._plans.append((extent, plan))
                _step.report_text(trainer, "activations/plan", str(plan))
        elif plan is not self.plan:
            plan.apply(self._handle.forwards)
        self.plan = plan

    def _wrap(self, pl_module: LightningModule) -> None:
        self._unwrap()
        self._handle = CheckpointHandle(choose_blocks(pl_module, self._selectors))

    def _unwrap(self) -> None:
        self._handle.remove()
        if self._strategy is not None:
            del vars(self._strategy)["on_train_batch_start"]
        self._strategy, self._plans, self._parameters = None, [], []


def _check_step_can_be_rehearsed(pl_module: LightningModule) -> None:
    if not pl_module.automatic_optimization:
        cause = "with manual optimization that would step the optimizers"
    elif "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
        cause = "with `dataloader_iter` that would use up batches"
    else:
        return
    raise ValueError(
        f"`memory_budget` and `measure` rehearse `training_step`, and {cause}. Leave them out, "
        "and choose what to recompute with `ActivationCheckpointing(modules=...)`."
    )


def _rehearse(
    trainer: Trainer,
    pl_module: LightningModule,
    batch: Any,
    batch_idx: int,
    mode: _private.DispatchMode,
) -> Sequence[Tensor | None]:
    """Run the step past the strategy, so that neither DDP nor any hook of Lightning sees it."""
    own_batch = map_leaves(batch, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)
    arguments = _private.step_arguments(trainer, own_batch, batch_idx)

    def loss() -> Tensor | None:
        for module in pl_module.modules():
            if isinstance(module, LightningModule):
                vars(module)["log"] = _ignore  # until the probe rewinds the module's attributes
        with trainer.precision_plugin.train_step_context():
            output = pl_module.training_step(*arguments)
        return output.get("loss") if isinstance(output, Mapping) else output

    with torch.enable_grad():
        return probe_step(pl_module, loss, mode)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
