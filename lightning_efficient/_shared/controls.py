"""What a step may change of its Trainer: the optimizers' settings, schedulers, and the stop."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_efficient._compat.torch_wrappers import trainer_of
from lightning_efficient._shared.trees import ContainerSnapshot


class Controls:
    """Their state at one moment. It is empty for a model without a Trainer."""

    def __init__(self, model: nn.Module) -> None:
        self._trainer, tables = trainer_of(model), list[Any]()
        self._should_stop = getattr(self._trainer, "should_stop", None)
        if self._should_stop is not None:  # Fabric has a stand-in for a Trainer, without these
            configs = self._trainer.lr_scheduler_configs
            schedulers = [each.scheduler for each in configs]
            for optimizer in self._trainer.optimizers:
                tables += optimizer.param_groups, *optimizer.param_groups
            tables += [*map(vars, schedulers), *_tables_of([*schedulers, *vars(model).values()])]
        self._tables = ContainerSnapshot(tables)

    @property
    def have_settings_changed(self) -> bool:
        """Whether an optimizer or a scheduler has been touched since."""
        return not self._tables.is_unchanged()

    @property
    def has_stop_changed(self) -> bool:
        """Whether the Trainer has been asked to stop since."""
        return self._should_stop != getattr(self._trainer, "should_stop", None)

    def restore(self) -> None:
        """Go back to that moment."""
        self._tables.restore()
        if self.has_stop_changed:
            self._trainer.should_stop = self._should_stop


def _tables_of(values: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The attributes of the schedulers among these, and of those that they chain."""
    for scheduler in (each for each in values if isinstance(each, LRScheduler)):
        yield vars(scheduler)
        for value in vars(scheduler).values():
            yield from _tables_of(value if isinstance(value, list | tuple) else [value])
