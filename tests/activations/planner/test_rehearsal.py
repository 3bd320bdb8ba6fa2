"""A rehearsal uses nothing up, hides no error and leaves nothing behind."""

import copy
import gc
import itertools
import sys
import threading
import weakref

import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

import lightning_efficient as le
from lightning_efficient._shared.memory import is_out_of_memory
from tests.activations.models import (
    WIDTH,
    Block,
    Stack,
    Task,
    assert_identical,
    fit,
    next_random_numbers,
    random_batches,
    seed,
)


def noise():
    return (torch.randn(WIDTH) for _ in range(3))


class Locked:
    def __init__(self):
        self.lock, self.left = threading.Lock(), 3

    def __iter__(self):
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return 1.0


# How a batch is made, and how the step takes it apart.
BATCHES = {
    "in a dict": (lambda x: {"x": x, "terms": noise()}, lambda batch: batch.values()),
    "in a tuple": (lambda x: (x, map(torch.sin, noise())), lambda batch: batch),
    "nested": (lambda x: [x, ([iter([1, 2])],)], lambda batch: (batch[0], batch[1][0][0])),
    "with a lock": (lambda x: [x, Locked()], lambda batch: batch),
    "the batch itself": (lambda x: itertools.chain([x], noise()), lambda b: (next(b), b)),
}


class Summing(Task):
    def __init__(self, unpack):
        super().__init__(Stack(lambda: Block(nn.Dropout())))
        self.unpack = unpack

    def loss(self, batch):
        x, terms = self.unpack(batch)
        return super().loss(x + sum(terms))


def trained(make_task, make_batch, *callbacks):
    seed()
    fit(task := make_task(), list(map(make_batch, random_batches(8, 8, 16))), *callbacks)
    return task.state_dict(), next_random_numbers()


@pytest.mark.parametrize("kind", BATCHES)
def test_an_iterator_in_a_batch_reaches_the_real_step_whole(kind):
    make_batch, unpack = BATCHES[kind]
    callback = le.ActivationCheckpointing(memory_budget="80%")
    with pytest.warns(UserWarning, match="draws from an iterator.*as a list"):
        actual = trained(lambda: Summing(unpack), make_batch, callback)
    assert_identical(actual, trained(lambda: Summing(unpack), make_batch))
    assert len(callback.plan.checkpointed_modules) == 3


def test_such_a_batch_is_not_split_for_the_budget():
    make_batch, unpack = BATCHES["in a dict"]
    callbacks = (
        le.ActivationCheckpointing(memory_budget="50%"),
        le.GradientAccumulator(micro_batch_size="auto"),
    )
    with pytest.warns(UserWarning, match="draws from an iterator"):
        actual = trained(lambda: Summing(unpack), make_batch, *callbacks)
    torch.testing.assert_close(actual, trained(lambda: Summing(unpack), make_batch))


def test_an_iterator_that_the_model_holds_is_not_drawn_from():
    class Drawing(Task):
        def __init__(self):
            super().__init__()
            self.unlabeled = noise()

        def loss(self, batch):
            return super().loss(batch + next(self.unlabeled))

    with pytest.warns(UserWarning, match="of type `generator`"):
        actual = trained(Drawing, torch.clone, le.ActivationCheckpointing(measure=True))
    assert_identical(actual, trained(Drawing, torch.clone))


def test_an_iterator_that_the_step_leaves_alone_and_a_log_do_not_stop_planning(tmp_path):
    with open(tmp_path / "log", "w") as log:
        task = Summing(lambda batch: (batch[0], [task.file.write("step")]))
        task.file, callback = log, le.ActivationCheckpointing(memory_budget="1GB")
        fit(task, [[torch.randn(8, WIDTH), terms := noise()]], callback)
    assert (callback.plan.checkpointed_modules, len(list(terms))) == ([], 3)


@pytest.mark.parametrize("kind", ["in a dict", "in a tuple", "nested"])
def test_the_function_spares_an_iterator_in_the_batch_that_its_step_refers_to(kind):
    make_batch, unpack = BATCHES[kind]
    task, batch = Summing(unpack), make_batch(torch.randn(8, WIDTH))
    with pytest.warns(UserWarning, match="draws from an iterator"):
        le.checkpoint_modules(task, memory_budget="80%", step=lambda: task.loss(batch))
    _, terms = unpack(batch)
    assert len(list(terms)) == (2 if kind == "nested" else 3)


class Interrupted(Task):
    """Changes all kinds of state, and calls ``interrupt`` at some point of its first step."""

    def __init__(self, interrupt, where):
        super().__init__(Stack(lambda: Block(nn.BatchNorm1d(4 * WIDTH), nn.Dropout()), depth=2))
        self.register_buffer("queue", torch.zeros(2**15))
        self.steps, is_pending = 0, [True]
        self.at = lambda place: place == where and is_pending and is_pending.pop() and interrupt()

    def loss(self, batch):
        self.steps += 1
        self.queue += 1
        loss = super().loss(batch.repeat(2, 1))
        self.at("forward")
        loss.register_hook(lambda _: self.at("backward") or None)
        weakref.finalize(torch.ones(1), self.at, "finalizer")
        return loss

    def state(self):
        return copy.deepcopy(self.state_dict()), self.steps, torch.get_rng_state()


def raising(kind):
    def interrupt():
        raise kind

    return interrupt


@pytest.mark.parametrize("size", [None, "auto"])
@pytest.mark.parametrize("where", ["forward", "backward", "finalizer"])
@pytest.mark.parametrize("kind", [SIGTERMException, KeyboardInterrupt])
def test_an_interrupt_ends_fit_and_leaves_the_model_as_it_was(kind, where, size):
    class Watched(Interrupted):
        def on_train_batch_start(self, batch, batch_idx):
            self.before = self.state()

    task, hook = Watched(raising(kind), where), sys.unraisablehook
    callbacks = (
        le.ActivationCheckpointing(memory_budget="1GB"),
        le.GradientAccumulator(micro_batch_size=size),
    )
    with pytest.raises(SystemExit) as caught:  # which Lightning makes of a KeyboardInterrupt too
        fit(task, random_batches(8), *callbacks)
    assert kind in (caught.type, type(caught.value.__context__))
    assert_identical(task.state(), task.before)
    assert all(parameter.grad is None for parameter in task.parameters())
    assert sys.unraisablehook is hook


@pytest.mark.parametrize("function", ["_undo", "come_back", "restore", "refill", "_measure"])
def test_an_interrupt_in_the_planners_own_code(function):
    def interrupt(frame, event, argument):
        if frame.f_code.co_name == function and task.queue.any() | (function != "_undo"):
            sys.settrace(None)
            raise KeyboardInterrupt

    task, x = Interrupted(None, None), torch.randn(8, WIDTH)
    before, tracer = task.state(), sys.gettrace()
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            le.checkpoint_modules(task, step=lambda: task.loss(x))
    finally:
        sys.settrace(tracer)
    assert_identical(task.state(), before)


@pytest.mark.parametrize("kind", [TimeoutError, torch.AcceleratorError])
def test_the_rehearsal_of_one_sample_hides_no_error_that_has_another_cause(kind):
    callbacks = (
        le.ActivationCheckpointing(memory_budget="1GB"),
        le.GradientAccumulator(micro_batch_size="auto"),
    )
    with pytest.raises(kind):
        fit(Interrupted(raising(kind), "forward"), random_batches(8), *callbacks)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("GET was unable to find an engine to execute this computation", True),
        ("FIND was unable to find an engine to execute this computation", True),
        ("Unable to find a valid cuDNN algorithm to run convolution", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_how_cudnn_runs_out_of_memory(message, expected):
    assert is_out_of_memory(RuntimeError(message)) is expected


@pytest.mark.parametrize("settings", [{}, {"memory_budget": "80%"}, {"device_memory": "1GB"}])
def test_no_tensor_outlives_fit(settings, device):
    def storages():
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
        return {each.untyped_storage().data_ptr() for each in tensors if each.numel() > 1}

    def left_by(*callbacks):
        task = Task(Stack(lambda: Block(nn.BatchNorm1d(4 * WIDTH), nn.Dropout()), depth=6))
        batches, before = random_batches(256, 512), storages()
        trainer = fit(task, batches, *callbacks, accelerator=device)
        return len(storages() - before), trainer

    gc.collect()
    gc.disable()  # what a cycle holds is lost to the next run too
    try:
        (plain, _), (ours, _) = left_by(), left_by(le.ActivationCheckpointing(**settings))
    finally:
        gc.enable()
    assert 0 < ours <= plain
