"""State of any kind is rewound, for a recomputation and for a rehearsal."""

import copy
import gc
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.activation_referee import count_flops, peak_bytes
from lightning_efficient import ActivationCheckpointing, LossScalingPrecision, checkpoint_modules
from lightning_efficient.activations.verify import check_arrived
from tests.activations.containers import CONTAINERS, Plain, read, write
from tests.activations.models import (
    CHOICES,
    WIDTH,
    Block,
    Stack,
    Task,
    ahead_of_the_device,
    assert_exact,
    assert_identical,
    assert_trains_the_same,
    fit,
    outcome,
    squared_output,
)
from tests.simulated_device import DEVICE


def count_up(helper):
    helper.x += 1
    return helper.x / 3


def add_in_place(array):
    array += 1
    return float(array[0])


SOURCES = {
    "NumPy generator": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "NumPy RandomState": (lambda: np.random.RandomState(0), lambda rng: rng.randn()),
    "Python generator": (lambda: random.Random(0), lambda rng: rng.gauss()),
    "torch generator": (
        lambda: torch.Generator().manual_seed(0),
        lambda rng: torch.rand((), generator=rng),
    ),
    "global normal numbers": (lambda: None, lambda _: np.random.randn() * random.gauss()),
    "NumPy array": (lambda: np.zeros(3), add_in_place),
    "helper": (lambda: Plain(0), count_up),
    "helper with a generator": (lambda: Plain(np.random.default_rng(0)), lambda h: h.x.random()),
    "tensor in a list": (lambda: [torch.zeros(())], lambda held: held[0].add_(1).clone()),
    "tensor in a tuple": (lambda: (torch.zeros(()),), lambda held: held[0].add_(1).clone()),
    "unregistered module": (
        lambda: [nn.BatchNorm1d(1, affine=False)],
        lambda held: held[0](torch.randn(4, 1)).sum() + held[0].running_var.clone(),
    ),
}


class Drawing(Block):
    def __init__(self, kind, source=None):
        super().__init__()
        self.kind, self.source = kind, source

    def forward(self, x, source=None):
        return super().forward(
            x * SOURCES[self.kind][1](source if self.source is None else self.source)
        )


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_of_numbers_as_an_attribute(kind, choice):
    assert_exact(Stack(lambda: Drawing(kind, SOURCES[kind][0]())), choice=choice)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_of_numbers_as_an_argument(kind):
    def step(model):
        make, draw = SOURCES[kind]
        model(torch.randn(6, WIDTH), source := make()).square().sum().backward()
        return draw(source)

    assert_exact(Stack(lambda: Drawing(kind)), step)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", SOURCES)
def test_a_rehearsal_uses_up_no_source_of_numbers(kind):
    task = Task(Stack(lambda: Drawing(kind, SOURCES[kind][0]())))
    batches = [torch.randn(size, WIDTH) for size in (6, 12)]
    assert_trains_the_same(task, batches, ActivationCheckpointing(measure=True))


class Doubling(Block):
    def __init__(self, container=None):
        super().__init__()
        self.container = container

    def forward(self, x, container=None):
        container = self.container if container is None else container
        write(container, 2 * read(container))
        return super().forward(x * read(container))


@pytest.mark.parametrize("outlives_the_call", [False, True])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_an_argument_that_the_blocks_write_to(kind, outlives_the_call):
    def step(model):
        scale = torch.rand(WIDTH, requires_grad=True)
        kept = [CONTAINERS[kind](scale)]
        loss = model(torch.randn(6, WIDTH), kept[0] if outlives_the_call else kept.pop()).sum()
        gc.collect(0)
        loss.backward()
        return scale.grad, [read(container) for container in kept]

    assert_exact(Stack(Doubling), step)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_an_attribute_that_the_blocks_write_to(kind):
    def make():
        torch.manual_seed(0)
        return Stack(lambda: Doubling(CONTAINERS[kind](torch.rand(WIDTH))))

    checkpoint_modules(wrapped := make())
    assert_identical(outcome(wrapped, squared_output), outcome(make(), squared_output))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_batch_is_changed_once_and_a_larger_one_is_planned_for(kind):
    class Normalizing(Task):
        def loss(self, batch):
            write(batch, read(batch) / 255)
            return super().loss(read(batch).mul_(2))

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def on_train_batch_end(self, *args):
            plans.append(callback.plan)

    callback, weights, data = ActivationCheckpointing(measure=True), [], 255 * torch.rand(64, WIDTH)
    for callbacks in ([], [callback]):
        torch.manual_seed(0)
        plans, batches = [], [CONTAINERS[kind](data[:size].clone()) for size in (32, 16, 64)]
        fit(task := Normalizing(), batches, *callbacks)
        weights.append(task.state_dict())
    assert_identical(*weights)
    assert plans[0] is plans[1]
    assert plans[2].unwrapped_peak > 1.5 * plans[0].unwrapped_peak


def test_a_rehearsal_changes_no_hyperparameter_array_or_global_tensor():
    total = torch.zeros(())

    class Annealing(Task):
        def __init__(self, temperature=1.0):
            super().__init__()
            self.save_hyperparameters()

        def loss(self, batch):
            self.hparams.temperature /= 2
            batch["array"] *= 3
            total.add_(1)
            return super().loss(batch["x"])

    batch = {"x": torch.randn(6, WIDTH), "array": np.ones(2)}
    fit(task := Annealing(), [batch], ActivationCheckpointing(measure=True))
    assert (task.hparams.temperature, batch["array"].tolist(), total) == (0.5, [3, 3], 1)


def test_an_array_that_is_refilled_before_backward():
    class Reading(Block):
        def forward(self, x, array):
            return super().forward(x * float(array[0]))

    def step(model):
        loss = model(torch.randn(6, WIDTH), array := np.ones(1)).sum()
        array += 1
        loss.backward()
        return array

    assert_exact(Stack(Reading), step)


def test_an_argument_keeps_its_identity():
    fast, slow = Plain("mode"), Plain("mode")

    class Switching(Block):
        def forward(self, x, mode):
            return super().forward(x * {fast: 2, slow: 3}[mode])

    assert_exact(Stack(Switching), lambda m: m(torch.randn(6, WIDTH), fast).sum().backward())


def test_an_argument_that_holds_the_output_does_not_keep_the_graph_alive():
    model, container = Stack(Doubling), Plain(torch.rand(WIDTH))
    checkpoint_modules(model)
    container.output = model(torch.randn(6, WIDTH), container)
    storage = weakref.ref(container.output.untyped_storage())
    del container
    assert storage() is None


def test_attributes_that_change_between_steps_and_before_backward():
    class Scaled(Block):
        def forward(self, x):
            return super().forward(x * self.settings.x[0])

    def step(model):
        for block in model.blocks:
            block.settings.x[0] += 1
        loss = model(torch.randn(6, WIDTH)).sum()
        model.blocks[0].settings.x.insert(0, 5)
        model.blocks[1].settings = Plain([7])
        loss.backward()
        return [block.settings.x.copy() for block in model.blocks]

    model = Stack(Scaled)
    for block in model.blocks:
        block.settings = Plain([1])
    assert_exact(model, step)


def test_an_object_that_threads_share_and_the_model_itself_are_not_rewound():
    model, seen = Stack(), []
    log = model.blocks[0].log = Plain(0)
    log.lock, model.blocks[0].model, model.phase = threading.Lock(), [model], "forward"
    model.blocks[0].layers.register_forward_pre_hook(lambda *_: seen.append((log.x, model.phase)))
    checkpoint_modules(model)
    loss = model(torch.randn(6, WIDTH)).sum()
    log.x, model.phase = 1, "backward"
    loss.backward()
    assert seen == [(0, "forward"), (1, "backward")]


class Codebook(Block):
    """Averages into a frozen parameter, before or after it is used, from some call on."""

    def __init__(self, name, rows, when, start):
        super().__init__()
        self.name, self.when, self.wait = name, when, start
        setattr(self, name, nn.Parameter(torch.randn(rows, WIDTH), requires_grad=False))

    def forward(self, x):
        codes, self.wait = getattr(self, self.name), self.wait - 1
        if self.when == "rebound" and self.wait < 0:
            codes.data = codes.data / 2 + x.detach().mean(0)
        if self.when == "before" and self.wait < 0:
            codes.data.lerp_(x.detach().mean(0), 0.5)
        output = super().forward(x @ codes[:WIDTH]) * codes[0]
        if self.when == "after" and self.wait < 0:
            codes.data.lerp_(x.detach().mean(0), 0.5)
        return output


@pytest.mark.parametrize("when", ["before", "after", "rebound"])
@pytest.mark.parametrize(
    ("name", "rows", "start"),
    [
        ("expert_bias", 8, 0),
        ("weight", 8, 5),
        ("codes", 2**12, 0),
        ("codes", 2**12, 5),
        ("codes", 2**18, 0),
    ],
)
def test_a_frozen_parameter_that_is_written_through_data(name, rows, start, when):
    model = Stack(lambda: Codebook(name, rows, when, start), depth=2)
    checkpoint_modules(wrapped := copy.deepcopy(model))
    steps = start + 2
    assert_identical(outcome(wrapped, squared_output, steps), outcome(model, squared_output, steps))
    flops = [count_flops(lambda each=each: squared_output(each)) for each in (model, wrapped)]
    assert flops[0] < flops[1]


def test_a_plan_for_blocks_that_write_a_very_large_frozen_parameter():
    model, x = Stack(lambda: Codebook("codes", 2**18, "before", 0), 4), torch.randn(2**15, WIDTH)
    unwrapped = peak_bytes(lambda: model(x).sum().backward())
    plan = checkpoint_modules(model, step=lambda: model(x).sum()).plan
    model.zero_grad()
    assert plan.unwrapped_peak == pytest.approx(unwrapped, rel=0.03)
    assert plan.predicted_peak == pytest.approx(
        peak_bytes(lambda: model(x).sum().backward()), rel=0.15
    )
    assert plan.recomputed_flops > 0


def start_writing_late_on_the_device(as_buffer):
    model = Stack(lambda: Codebook("codes", 2**12, "before", 6), depth=1).to(DEVICE)
    if as_buffer:
        model.blocks[0].register_buffer("codes", model.blocks[0]._parameters.pop("codes").data)
    checkpoint_modules(wrapped := copy.deepcopy(model), Codebook)
    exact = []
    for _ in range(11):
        x = torch.randn(6, WIDTH).to(DEVICE)
        with ahead_of_the_device():
            found = [
                torch.autograd.grad(m(x).sum(), m.blocks[0].layers[0].weight)
                for m in (model, wrapped)
            ]
        try:
            check_arrived()
        except RuntimeError as error:
            return exact, str(error)
        exact.append(found[0][0].equal(found[1][0]))
    return exact, None


def test_a_late_write_that_spot_checks_miss_is_refused_and_a_buffer_is_the_fix(simulated):
    ((exact, message),) = simulated(1).run(start_writing_late_on_the_device, False)
    assert exact == [True] * 6
    assert "`blocks.0` (Codebook)" in message
    assert simulated(1).run(start_writing_late_on_the_device, True) == [([True] * 11, None)]


def test_frozen_weights_are_not_copied():
    model = Stack(lambda: nn.Sequential(nn.Linear(1100, 1100), nn.Tanh())).requires_grad_(False)
    checkpoint_modules(model)
    x = torch.randn(2, 1100, requires_grad=True)
    assert peak_bytes(lambda: model(x).sum().backward()) < model.blocks[0][0].weight.nbytes / 10


def test_the_precision_plugins_copy_of_the_buffers_is_no_activation():
    def plan(**settings):
        task = Task(Stack())
        task.register_buffer("table", torch.zeros(2**20))
        fit(
            task,
            [torch.randn(256, WIDTH)],
            callback := ActivationCheckpointing(measure=True),
            **settings,
        )
        return callback.plan

    plugin = LossScalingPrecision("bf16-mixed")
    ours, stock = plan(plugins=plugin), plan(precision="bf16-mixed")
    assert ours.measured_peak == pytest.approx(stock.measured_peak, rel=0.05)
    assert ours.unwrapped_peak == pytest.approx(stock.unwrapped_peak, rel=0.05)
    assert (plugin.total_steps, plugin.skipped_steps) == (1, 0)


def train_with_dropout_on_the_device():
    assert not hasattr(torch.get_device_module(DEVICE), "_initialized")

    def step(model):
        model(torch.randn(6, WIDTH).to(DEVICE)).square().sum().backward()
        return torch.rand(3, device=DEVICE)

    model = Stack(lambda: Block(nn.Dropout(0.5), nn.BatchNorm1d(4 * WIDTH))).to(DEVICE)
    for choice in CHOICES:
        assert_exact(model, step, choice)
        model.zero_grad()
    handle = checkpoint_modules(
        model, step=lambda: model(torch.ones(512, WIDTH, device=DEVICE)).sum()
    )
    return handle.plan.measured_peak / handle.plan.unwrapped_peak


def test_dropout_on_a_device_that_torchs_checkpoint_does_not_replay(simulated):
    (share,) = simulated(1).run(train_with_dropout_on_the_device)
    assert 0.2 < share < 0.8
