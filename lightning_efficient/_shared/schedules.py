"""Recording the learning rates and their schedulers, which a step may change itself."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_efficient._compat.torch_wrappers import trainer_of
from lightning_efficient._shared.trees import ContainerSnapshot


def optimizer_settings(model: nn.Module) -> ContainerSnapshot:
    """Those of its Trainer's optimizers and schedulers. Without a Trainer there are none."""
    trainer, tables = trainer_of(model), list[Any]()
    # Fabric has a stand-in for a Trainer, without these.
    if (configs := getattr(trainer, "lr_scheduler_configs", None)) is not None:
        schedulers = [each.scheduler for each in configs]
        for optimizer in trainer.optimizers:
            tables += optimizer.param_groups, *optimizer.param_groups
        tables += [*map(vars, schedulers), *_tables_of([*schedulers, *vars(model).values()])]
    return ContainerSnapshot(tables)


def _tables_of(values: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The attributes of the schedulers among these, and of those that they chain."""
    for scheduler in (each for each in values if isinstance(each, LRScheduler)):
        yield vars(scheduler)
        for value in vars(scheduler).values():
            yield from _tables_of(value if isinstance(value, list | tuple) else [value])
