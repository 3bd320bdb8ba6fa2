"""Undoing what a rehearsed step does outside its model: to optimizers, data and callbacks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.torch_wrappers import trainer_of
from lightning_efficient._shared.rewind import Snapshot, run_to_the_end
from lightning_efficient._shared.schedules import optimizer_settings
from lightning_efficient._shared.trees import ContainerSnapshot

_OWN_PACKAGES = "lightning.", "pytorch_lightning.", "lightning_efficient."


@contextmanager
def surroundings_rewound(model: nn.Module, replace: Callable[[Any, bool], Any]) -> Iterator[None]:
    """Writes to older tensors are the caller's to undo. ``replace`` is as for ``Snapshot``."""
    trainer, met = trainer_of(model), set[int]()
    with ExitStack() as stack:

        def note(optimizer: Optimizer, *_: object) -> None:
            if id(optimizer) not in met:
                met.add(id(optimizer))
                stack.callback(run_to_the_end, _record(optimizer).restore)

        stack.callback(run_to_the_end, optimizer_settings(model).restore)
        if getattr(trainer, "should_stop", None) is False:
            stack.callback(setattr, trainer, "should_stop", False)
        for known in (*getattr(trainer, "optimizers", ()), *vars(model).values()):
            if isinstance(known, Optimizer):
                note(known)
        stack.enter_context(register_optimizer_step_pre_hook(note))
        stack.enter_context(torch_ops.dropping_new_gradient_hooks(list(model.parameters())))
        others = getattr(trainer, "datamodule", None), *getattr(trainer, "callbacks", ())
        theirs = [x for x in others if x is not None and not _is_own(type(x))]
        stack.enter_context(_rewound_when_read(theirs, model, replace))
        yield


def _record(optimizer: Optimizer) -> ContainerSnapshot:
    groups, state = optimizer.param_groups, getattr(optimizer, "state", {})
    containers = groups, *groups, state, *state.values()
    return ContainerSnapshot([each for each in containers if isinstance(each, dict | list)])


def _is_own(kind: type) -> bool:
    return kind.__module__.startswith(_OWN_PACKAGES)


@contextmanager
def _rewound_when_read(
    owners: list[Any], model: nn.Module, replace: Callable[[Any, bool], Any]
) -> Iterator[None]:
    """Only the attributes that the step uses, since the others may hold a whole data set."""
    unread, thread = {id(each): dict(vars(each)) for each in owners}, threading.get_ident()
    with ExitStack() as stack:

        def read(owner: Any, look_up: Callable[[Any, str], Any], name: str) -> Any:
            if name in (table := unread.get(id(owner), {})) and threading.get_ident() == thread:
                holder, attributes = {name: table.pop(name)}, look_up(owner, "__dict__")
                if attributes.get(name) is holder[name]:
                    with torch_ops.without_dispatch_modes():
                        snapshot = Snapshot([holder], leave_alone=[model], replace=replace)
                        stack.enter_context(snapshot.rewound())
                    attributes.update(holder)
            return look_up(owner, name)

        stack.callback(run_to_the_end, ContainerSnapshot(list(map(vars, owners))).restore)
        stack.callback((patches := Patches()).restore)
        for kind in set(map(type, owners)):
            patches.replace(kind, "__getattribute__", partialmethod(read, kind.__getattribute__))
        yield
