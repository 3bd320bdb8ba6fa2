"""The default weight against the true big batch, for losses as people write them."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_efficient import GradientAccumulator, accumulate
from tests import simulated_device
from tests.accumulation.regression import fit, own
from tests.accumulation.test_weights import Text
from tests.simulated_device import DEVICE, make_simulated_trainer
from tests.trainers import loader

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 9.0], dtype=torch.float64)


def network():
    torch.manual_seed(0)
    return nn.Linear(4, 3).double()


def window(sizes=(8, 3, 1, 4), empty=()):
    """Sequences of 6 positions. Some are padded, and all are in the batches listed as empty."""
    generator, batches = torch.Generator().manual_seed(1), []
    for index, size in enumerate(sizes):
        lengths = torch.randint(1, 7, (size, 1), generator=generator) * (index not in empty)
        mask, y = torch.arange(6) < lengths, torch.randint(3, (size, 6), generator=generator)
        x = torch.randn(size, 6, 4, generator=generator, dtype=torch.float64)
        batches.append({"x": x, "y": y, "mask": mask, "labels": y.masked_fill(~mask, -100)})
    return batches


def entropy(z, labels, **settings):
    return F.cross_entropy(z.flatten(0, 1), labels.flatten(), **settings)


def each(z, b):
    return F.cross_entropy(z.mT, b["y"], reduction="none")


def masked(z, b):
    return each(z, b) * b["mask"]


OVER_LABELS = {
    "padded": lambda z, b: entropy(z, b["labels"]),
    "two dimensions": lambda z, b: F.cross_entropy(z.mT, b["labels"]),
    "class weights": lambda z, b: entropy(z, b["labels"], weight=CLASS_WEIGHTS.to(z)),
    "smoothed": lambda z, b: entropy(z, b["labels"], label_smoothing=0.1),
    "mask": lambda z, b: masked(z, b).sum() / b["mask"].sum(),
    "clamped mask": lambda z, b: masked(z, b).sum() / b["mask"].sum().clamp(min=1),
    "mask's mean": lambda z, b: masked(z, b).mean() / b["mask"].double().mean(),
    "divided first": lambda z, b: (masked(z, b) / b["mask"].sum()).sum(),
    "in bits": lambda z, b: 0.5 * entropy(z, b["labels"]) / 0.693,
    "warming up": lambda z, b: 0.0 * (loss := entropy(z, b["labels"])) + loss,
    "two heads": lambda z, b: (entropy(z, b["labels"]) + entropy(-z, b["labels"])) / 2,
}
READ_BY_THE_STEP = {
    "selected": lambda z, b: each(z, b)[b["mask"]].mean(),
    "a number": lambda z, b: masked(z, b).sum() / max(int(b["mask"].sum()), 1),
    "a stand-in": lambda z, b: entropy(z, b["labels"]) if b["mask"].any() else z.sum() * 0,
    "a constant": lambda z, b: (
        entropy(z, b["labels"]) if b["mask"].any() else z.new_zeros((), requires_grad=True)
    ),
    "two branches": lambda z, b: OVER_LABELS["padded" if len(z) > 4 else "clamped mask"](z, b),
}
OVER_SAMPLES = {
    "mean": lambda z, b: z.square().mean(),
    "kernel": lambda z, b: F.mse_loss(z, b["x"][..., :3]),
    "soft labels": lambda z, b: F.cross_entropy(z[:, 0], b["x"][:, 0, :3].softmax(1)),
    "batchmean": lambda z, b: F.kl_div(
        z.log_softmax(2), z.detach().sigmoid(), reduction="batchmean"
    ),
    "sum by length": lambda z, b: (z.square().sum() + z.sum()) / len(z),
    "sequences": lambda z, b: (masked(z, b).sum(1) / b["mask"].sum(1)).mean(),
    "sequences summed": lambda z, b: (masked(z, b).sum(1) / b["mask"].sum(1)).sum() / len(z),
    "nested": lambda z, b: torch.nested.as_nested_tensor(list(z), layout=torch.jagged).mean(),
    "features averaged": lambda z, b: z.square().mean(0).mean(),
    "auxiliary labels": lambda z, b: z.square().mean() + 1e-9 * entropy(z, b["labels"]),
    "features summed": lambda z, b: z.square().mean(0).sum(),
    "unseen": lambda z, b: z.flatten() @ (z.flatten() * z.new_tensor([1 / len(z)])),
}
SUMS = {
    "sum": lambda z, b: masked(z, b).sum(),
    "kernel": lambda z, b: entropy(z, b["labels"], reduction="sum"),
    "mean times length": lambda z, b: z.square().mean() * len(z),
    "mean times count": lambda z, b: entropy(z, b["labels"]) * b["mask"].sum(),
}


def of_model(loss):
    return lambda model, batch: loss(model(batch["x"]), batch)


def big_batch(loss, batches):
    model = network()
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    (value := loss(model, whole)).backward()
    return value.detach(), model.weight.grad


def check(loss, batches, expected=None, **settings):
    value, gradient = expected or big_batch(loss, batches)
    fit(module := Text(network(), loss), batches, GradientAccumulator(len(batches), **settings))
    torch.testing.assert_close(module.model.weight.grad, gradient)
    if not settings:
        result = accumulate(model := network(), batches, partial(loss, model))
        torch.testing.assert_close((result, model.weight.grad), (value, gradient))


@pytest.mark.parametrize("size", [None, 2, "auto"])
@pytest.mark.parametrize("name", [*OVER_LABELS, *READ_BY_THE_STEP])
def test_a_mean_over_labels(name, size):
    loss = of_model((OVER_LABELS | READ_BY_THE_STEP)[name])
    size = 4 if size == 2 and name == "two heads" else size  # or they could be one for each sample
    check(loss, window(empty=(0, 3)), **({"micro_batch_size": size} if size else {}))


@pytest.mark.parametrize("name", OVER_SAMPLES)
def test_a_mean_over_samples(name):
    check(of_model(OVER_SAMPLES[name]), window())


@pytest.mark.parametrize("combine", [lambda x: sum(x) / len(x), lambda x: torch.stack(x).mean()])
def test_a_loop_over_the_samples(combine):
    def loss(z, batch):
        return combine(list(map(F.cross_entropy, z, batch["labels"])))

    check(of_model(loss), window((8, 2, 1, 5)))


def test_a_sum_over_time_steps_does_not_count_by_their_number():
    def loss(z, batch):
        steps = range(int(batch["mask"].sum(1).max()))
        return sum(masked(z, batch)[:, step].mean() for step in steps)

    batches = window((4, 4))
    batches[0]["mask"][:, 2:] = False
    check(of_model(loss), batches)


@pytest.mark.parametrize("other", [lambda x: x.square().mean(), lambda x: F.mse_loss(x, 0 * x)])
@pytest.mark.parametrize("empty", [(), [1]])
def test_the_pixels_of_another_term_do_not_outweigh_labels(other, empty):
    def loss(z, batch):
        return entropy(z, batch["labels"]).nan_to_num() + other(0 * z.repeat(1, 100, 1))

    batches = window((4, 4), empty)
    value, gradient = big_batch(of_model(loss), batches)
    labels = int(batches[0]["mask"].sum())
    share = labels / (labels + 4) if empty else 1  # a batch without labels counts by its samples
    check(of_model(loss), batches, (share * value, share * gradient))


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_counts_as_one(name):
    loss, batches = of_model(SUMS[name]), window()
    check(loss, batches, [each / 4 for each in big_batch(loss, batches)])


@pytest.mark.parametrize("weight", ["auto", None])
def test_the_parts_of_a_sum_add_up(weight):
    loss, batches = of_model(SUMS["sum"]), window()
    expected = [each / 4 for each in big_batch(loss, batches)]
    check(loss, batches, expected, micro_batch_size=2, weight=weight)


def test_under_a_dispatch_mode():
    with FlopCounterMode(display=False):
        check(of_model(OVER_LABELS["in bits"]), window())


def test_a_penalty_on_the_weights_is_not_taken_for_the_loss():
    def loss(model, batch):
        return model.weight.square().mean() + 0.5 * model(batch["x"]).square().mean()

    check(loss, window())


HIDE = {
    "compiled": partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=True),
    "recomputed": lambda loss: partial(checkpoint, loss, use_reentrant=False, early_stop=False),
}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own
@pytest.mark.parametrize("hide", HIDE)
@pytest.mark.parametrize("name", ["class weights", "mask", "kernel", "sum"])
def test_a_loss_that_the_graph_hides(name, hide):
    torch.compiler.reset()
    loss, batches = (SUMS | OVER_SAMPLES | OVER_LABELS)[name], window((8, 3))
    expected = [each / (2 if name == "sum" else 1) for each in big_batch(of_model(loss), batches)]
    check(of_model(HIDE[hide](loss)), batches, expected)


def test_a_compiled_model_with_an_eager_loss_is_compiled_once():
    torch.compiler.reset()
    graphs, model = [], network()
    fast = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        accumulate(fast, window((3, 3)), partial(of_model(OVER_LABELS["padded"]), fast))
    assert len(graphs) == 1


def test_a_batch_without_labels_still_trains_its_other_term():
    def loss(z, batch):
        return entropy(z, batch["labels"]).nan_to_num() + z.square().mean()

    check(of_model(loss), window(empty=range(4)))


def taking_turns(model, batch):
    name = "padded" if len(batch["x"]) % 2 else "kernel"
    return of_model((OVER_SAMPLES | OVER_LABELS)[name])(model, batch)


def mean_of_each(loss, batches):
    results = [big_batch(loss, [batch]) for batch in batches]
    return [sum(column) / len(batches) for column in zip(*results, strict=True)]


def test_tasks_that_take_turns_count_alike():
    batches = window((40, 1))
    check(taking_turns, batches, mean_of_each(taking_turns, batches))


@pytest.mark.parametrize("batch", [object(), "text", {"a": torch.ones(2), "b": torch.ones(3)}])
def test_a_batch_that_cannot_be_counted_weighs_one(batch):
    accumulate(model := network(), [batch] * 2, lambda _: model.weight.norm())
    torch.testing.assert_close(model.weight.grad, F.normalize(model.weight.data, dim=(0, 1)))


@pytest.mark.parametrize("weight", ["auto", "samples"])
def test_numpy_arrays_are_counted(weight):
    loss, batches, model = of_model(OVER_SAMPLES["unseen"]), window(), network()
    arrays = [{"x": np.asarray(batch["x"])} for batch in batches]
    accumulate(model, arrays, lambda b: loss(model, {"x": torch.tensor(b["x"])}), weight=weight)
    torch.testing.assert_close(model.weight.grad, big_batch(loss, batches)[1])


class WithLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.model, self.loss = network(), loss

    def forward(self, batch):
        return self.loss(self.model, batch)


def padded(model, batch):
    return entropy(model(batch["x"]), batch["labels"])


def on_ranks(loss, per_rank):
    ddp = DistributedDataParallel(WithLoss(loss), find_unused_parameters=True)
    value = accumulate(ddp, own(per_rank), ddp)
    fit(module := Text(network(), loss), own(per_rank), GradientAccumulator(len(per_rank[0])))
    torch.testing.assert_close(module.model.weight.grad, ddp.module.model.weight.grad)
    return value, module.model.weight.grad


def test_on_ranks(ranks):
    batches = window(empty=[1])
    results = ranks(2).run(on_ranks, padded, [batches[:2], batches[2:]])
    torch.testing.assert_close(results, [big_batch(padded, batches)] * 2)
    batches = window((40, 1))
    results = ranks(2).run(on_ranks, taking_turns, [batches[:1], batches[1:]])
    torch.testing.assert_close(results, [tuple(mean_of_each(taking_turns, batches))] * 2)


def through_two_wrappers(per_rank):
    first, second = (DistributedDataParallel(x) for x in (network(), nn.PReLU().double()))
    accumulate(first, own(per_rank), partial(padded, lambda x: second(first(x))))
    return first.module.weight.grad, second.module.weight.grad


def test_parameters_in_a_second_wrapper(ranks):
    batches, both = window(), nn.Sequential(network(), nn.PReLU().double())
    results = ranks(2).run(through_two_wrappers, [batches[:2], batches[2:]])
    padded(both, {key: torch.cat([x[key] for x in batches]) for key in batches[0]}).backward()
    torch.testing.assert_close(results, [(both[0].weight.grad, both[1].weight.grad)] * 2)


def offloaded(loss, *args):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        return loss(*args)


def on_the_device(name, batches, hidden):
    loss = OVER_LABELS[name]
    loss = of_model(partial(offloaded, loss) if hidden else loss)
    moved = [{key: value.to(DEVICE) for key, value in batch.items()} for batch in batches]
    results, reads = [], []
    for weight in ("auto", None):
        module, model = Text(network(), loss), network().to(DEVICE)
        scaled = copy.deepcopy(model)
        before, backward = simulated_device.reads, torch.Tensor.backward
        value = accumulate(model, moved, partial(loss, model), weight=weight)
        accumulate(scaled, moved, partial(loss, scaled), weight=weight, backward=backward)
        callbacks = [GradientAccumulator(len(batches), weight=weight)]
        make_simulated_trainer(callbacks=callbacks).fit(module, loader(batches))
        reads.append(simulated_device.reads - before)
        results.append([(value.cpu(), x.weight.grad.cpu()) for x in (model, scaled, module.model)])
    return results[0], reads


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "hidden"), [*((name, False) for name in OVER_LABELS), ("mask", True)]
)
def test_counts_stay_on_the_device(simulated, name, hidden):
    batches = window(empty=(0, 3))
    ((results, (reads, without_weights)),) = simulated(1).run(on_the_device, name, batches, hidden)
    torch.testing.assert_close(results, [big_batch(of_model(OVER_LABELS[name]), batches)] * 3)
    assert reads < without_weights + len(batches)  # the report of a window reads a few
