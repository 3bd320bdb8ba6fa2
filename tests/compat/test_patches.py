"""Changing objects that are not ours, and leaving them as they were."""

import ast
import inspect
import itertools

import pytest
import torch

from lightning_efficient._compat.patches import REASONS, Patches
from lightning_efficient.trainer.namespaces import Callback
from tests.commands import ROOT
from tests.stack import PIECES, Stack, pieces
from tests.trainers import loader, make_trainer


class Owner:
    def method(self, text, *, times=1):
        return text * times


@pytest.fixture
def owner(monkeypatch):
    monkeypatch.setitem(REASONS, "method", "For this test.")
    monkeypatch.setitem(REASONS, "value", "For this test.")
    return Owner()


def wrapped(owner, mark):
    patches = Patches()
    patches.wrap(owner, "method", lambda original, *args, **kw: original(*args, **kw) + mark)
    return patches


def test_a_patch_needs_a_reason():
    with pytest.raises(KeyError, match=r"`method`.*REASONS"):
        wrapped(Owner(), "!")


@pytest.mark.parametrize("before", [{}, {"value": None}, {"value": 1}])
def test_a_value_returns_whoever_wrote_in_between(owner, before):
    vars(owner).update(before)
    patches = Patches()
    patches.replace(owner, "value", 2)
    patches.replace(owner, "value", 3)
    assert owner.value == 3
    owner.value = 4
    patches.restore()
    assert vars(owner) == before
    owner.value = 5
    patches.restore()
    assert owner.value == 5


def test_a_class_gets_back_what_it_had_or_inherited(owner):
    class Child(Owner):
        value = 1

    patches = Patches()
    for name in ("method", "value"):
        patches.replace(Child, name, 2)
    assert (Child().method, Child().value) == (2, 2)
    patches.restore()
    assert (Child.value, "method" in vars(Child)) == (1, False)


def test_a_wrapper_keeps_the_signature_and_what_it_shadowed(owner):
    owner.method = theirs = lambda text, *, times=1: text.upper() * times
    patches = wrapped(owner, "!")
    assert owner.method("a", times=2) == "AA!"
    assert inspect.signature(owner.method) == inspect.signature(theirs)
    patches.restore()
    assert owner.method is theirs


@pytest.mark.parametrize("order", [*map("".join, itertools.permutations("abc"))])
def test_wrappers_come_off_in_any_order(owner, order):
    active = {mark: wrapped(owner, mark) for mark in "abc"}
    for mark in order:
        active.pop(mark).restore()
        assert owner.method("") == "".join(active)
    assert vars(owner) == {}


def test_somebody_elses_later_wrapper_stays_and_ours_goes_quiet(owner):
    patches, ours = wrapped(owner, "!"), owner.method
    owner.method = theirs = lambda text: ours(text) + "?"
    patches.restore()
    assert (owner.method, owner.method("a")) == (theirs, "a?")


def test_every_reason_is_for_a_patch_in_use():
    patched = set()
    for path in ROOT.glob("lightning_efficient/**/*.py"):
        source = path.read_text()
        if path.stem != "patches" and ("patches" in source or path.parent.name == "_compat"):
            nodes = ast.walk(ast.parse(source))
            patched |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert set(REASONS) - patched == set()


class Fails(Callback):
    def __init__(self, hook):
        if hook is not None:
            setattr(self, hook, self.fail)

    def fail(self, trainer, *args, **kwargs):
        if trainer.global_step == 2 or trainer.fit_loop.batch_idx < 0:
            raise ZeroDivisionError


def outline(value):
    """Enough of an attribute to show a patch or a hook that was left behind."""
    if isinstance(value, dict) and all(map(callable, value.values())):
        return len(value)
    return type(value).__name__ if callable(value) else None


def state_after_fit(names, failing_hook):
    model = Stack(overflow_at=(4, 0) if names else None)
    settings = pieces(names, Fails(failing_hook))
    trainer = make_trainer(**settings, max_steps=3)
    if failing_hook is None:
        trainer.fit(model, loader([0] * 9))
    else:
        with pytest.raises(ZeroDivisionError):
            trainer.fit(model, loader([0] * 9))
    objects = [trainer, trainer.strategy, *trainer.optimizers, *model.modules()]
    return {
        "attributes": [{k: outline(v) for k, v in vars(each).items()} for each in objects],
        "tensor hooks": [len(parameter._backward_hooks or ()) for parameter in model.parameters()],
        "window": trainer.accumulate_grad_batches,
        "frequencies": [config.frequency for config in trainer.lr_scheduler_configs],
        "betas": [group["betas"] for each in trainer.optimizers for group in each.param_groups],
        "autocast": torch.is_autocast_enabled("cpu"),
    }


def compare_with_stock(failing_hook):
    ours, stock = state_after_fit(PIECES, failing_hook), state_after_fit((), failing_hook)
    for mine, theirs in zip(ours.pop("attributes"), stock.pop("attributes"), strict=True):
        assert mine == theirs, {*mine.items()} ^ {*theirs.items()}
    assert ours == stock, (ours, stock)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "failing_hook",
    [
        None,
        "setup",
        "on_fit_start",
        "on_after_backward",
        "on_before_optimizer_step",
        "on_train_batch_end",  # of the skipped step, while the scheduler is held back
    ],
)
def test_fit_leaves_every_object_as_stock_lightning_does(ranks, failing_hook):
    ranks(2).run(compare_with_stock, failing_hook)
