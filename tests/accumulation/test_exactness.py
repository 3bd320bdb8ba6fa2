"""Every window's gradient against that of the true big batch."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, IterableDataset

from lightning_efficient import GradientAccumulator, LossScalingPrecision, accumulate
from tests.accumulation.regression import (
    Regression,
    assert_same_weights,
    fit,
    make_batches,
    mean_of_means,
    merged_windows,
    network,
    own,
    train_by_big_batches,
    windows_of,
)
from tests.optimizers import UNUSUAL, TwoPass
from tests.trainers import MemoryLogger, loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:`training_step` returned `None`")

OBJECTIVES = [
    ({}, "samples"),
    ({"weight": None}, mean_of_means),
    ({"normalize": False}, lambda losses: sum(each.mean() for each in losses)),
    ({"weight": "samples"}, "samples"),
    ({"weight": lambda batch: torch.tensor(1e9 * len(batch), dtype=torch.float64)}, "samples"),
    ({"weight": "samples", "normalize": False}, lambda losses: torch.cat(losses).sum()),
]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_any_window_lengths_sizes_and_gaps(seed):
    random.seed(seed)
    settings, objective = OBJECTIVES[seed % len(OBJECTIVES)]
    length, count = random.randint(1, 5), random.randint(2, 12)
    choices = [0, 1, 2, 7, 60] if settings.get("weight") else [1, 2, 7, 60]
    data = make_batches([3] + [random.choice(choices) for _ in range(count - 1)], seed)
    gaps = {index for index in range(1, count) if random.random() < 0.3}
    windows = [[data[i] for i in w if i not in gaps] for w in windows_of(range(count), length)]
    net, _, gradients = train_by_big_batches(windows * 2, objective, clip=0.5)

    model = Regression(gaps)
    fit(model, data, GradientAccumulator(length, **settings), max_epochs=2, gradient_clip_val=0.5)
    assert_same_weights(model, net)
    torch.testing.assert_close(model.seen, gradients, rtol=1e-12, atol=1e-12)


def test_stock_accumulation_fails_the_same_check():
    data, model = make_batches([1, 9, 4]), Regression()
    fit(model, data, accumulate_grad_batches=2)
    with pytest.raises(AssertionError):
        assert_same_weights(model, train_by_big_batches(windows_of(data, 2))[0], 1e-3)


class CountReductions(Callback):
    count = 0

    def on_fit_start(self, trainer, pl_module):
        def hook(state, bucket):
            self.count += 1
            return allreduce_hook(None, bucket)

        trainer.strategy.model.register_comm_hook(None, hook)


def on_ranks(per_rank, length, settings, ddp):
    model, logger, reductions = Regression(), MemoryLogger(), CountReductions()
    callbacks = GradientAccumulator(length, **settings), reductions
    fit(model, own(per_rank), *callbacks, logger=logger, log_every_n_steps=1, ddp=ddp)
    return model.net, logger.history, reductions.count


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("weight", ["samples", None, "sum"])
def test_ranks_of_unequal_size(ranks, world_size, length, weight):
    random.seed(world_size + length)
    choices = [0, 0, 1, 5, 40] if weight == "samples" else [1, 5, 40]
    sizes = [[2] * 8] + [random.choices(choices, k=8) for _ in range(world_size - 1)]
    per_rank = [make_batches(each, seed) for seed, each in enumerate(sizes)]
    windows = merged_windows(per_rank, length)
    settings, objective = {"weight": weight}, weight or mean_of_means
    if weight == "sum":
        settings, objective = {"normalize": False}, lambda x: len(x) * mean_of_means(x) / world_size
    net, losses, gradients = train_by_big_batches(windows, objective)

    ddp = {"gradient_as_bucket_view": world_size == 3, "find_unused_parameters": length == 3}
    for result, history, reductions in ranks(world_size).run(
        on_ranks, per_rank, length, settings, ddp
    ):
        torch.testing.assert_close(result.state_dict(), net.state_dict(), rtol=0, atol=1e-12)
        assert reductions == len(windows)
        logged = {tag.split("/")[1]: list(values.values()) for tag, values in history.items()}
        assert logged["grad_norm"] == pytest.approx([float(g.norm()) for g in gradients])
        assert logged["micro_batches"] == [len(window) // world_size for window in windows]
        if weight != "sum":
            assert logged["loss"] == pytest.approx(losses, rel=1e-12)
        if weight == "samples":
            assert logged["weight"] == [sum(map(len, window)) for window in windows]


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Overstated(Stream):
    def __len__(self):
        return 20


@pytest.mark.parametrize("dataset", [Stream, Overstated, list])
@pytest.mark.parametrize(
    ("count", "limits", "used"),
    [(7, {}, 7), (1, {}, 1), (7, {"limit_train_batches": 5}, 5), (7, {"max_steps": 2}, 6)],
)
@pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__` defined")
def test_epochs_of_any_kind_and_length(dataset, count, limits, used):
    data, model = make_batches(range(1, count + 1)), Regression()
    stream = DataLoader(dataset(data), batch_size=None)
    fit(model, stream, GradientAccumulator(3, weight="samples"), max_epochs=2, **limits)
    epochs = 1 if "max_steps" in limits else 2
    assert_same_weights(model, train_by_big_batches(windows_of(data[:used], 3) * epochs)[0])


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_missing_batches_neither_repeat_nor_drop_a_gradient():
    a, b, c, d, e, f = make_batches([1, 2, 3, 4, 5, 6])
    model = Regression()
    with pytest.warns(UserWarning, match="1 micro-batches were not applied"):
        fit(
            model, [a, b, None, c, d, None, e, a, f, None], GradientAccumulator(2, weight="samples")
        )
    assert_same_weights(model, train_by_big_batches([[a, b], [c], [d, e, a]])[0])


def test_schedule_and_step_estimates():
    data, model = make_batches(range(1, 8)), Regression()
    accumulator = GradientAccumulator({1: 2, 3: 4}, weight="samples")
    trainer = fit(model, data, accumulator, max_epochs=4)
    windows = [window for length in (1, 2, 2, 4) for window in windows_of(data, length)]
    assert_same_weights(model, train_by_big_batches(windows)[0])
    assert accumulator.estimated_stepping_batches(trainer) == trainer.global_step == 17


class Estimating(Regression):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize(("ours", "trainers"), [(3, 1), (3, 3), (None, 3)])
def test_the_trainers_estimate_is_right(ours, trainers):
    model, accumulator = Estimating(), GradientAccumulator(ours)
    trainer = fit(model, make_batches([1] * 7), accumulator, accumulate_grad_batches=trainers)
    assert model.estimate == trainer.global_step == 3
    assert "backward" not in vars(trainer.strategy)


def stock_scaler():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))


@pytest.mark.parametrize("plugin", [stock_scaler, lambda: LossScalingPrecision(init_scale=1024)])
@pytest.mark.parametrize("fused", [False, True])
def test_fp16_with_large_weights_and_a_window_that_ends_with_none(plugin, fused):
    data, logger = make_batches([1, 300, 2, 0, 50, 4, 9]), MemoryLogger()
    model = Regression(gaps={5}, fused=fused).float()
    accumulator = GradientAccumulator(3, weight=lambda batch: 1e6 * len(batch))
    settings = {"plugins": plugin(), "logger": logger, "log_every_n_steps": 1}
    fit(model, [batch.float() for batch in data], accumulator, **settings)
    _, _, gradients = train_by_big_batches([data[:3], data[3:5], data[6:]])
    torch.testing.assert_close(model.seen, [g.float() for g in gradients], rtol=0.01, atol=2e-3)
    norms = list(logger.history["accumulation/grad_norm"].values())
    assert norms == pytest.approx([float(g.norm()) for g in gradients], rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"accumulation_steps": 0}, ValueError, "`accumulation_steps`.*at least 1, got 0"),
        ({"accumulation_steps": 2.0}, TypeError, "`accumulation_steps`"),
        ({"accumulation_steps": {}}, ValueError, "at least one epoch"),
        ({"accumulation_steps": {-1: 2}}, ValueError, "epoch"),
        ({"accumulation_steps": {1: 0}}, ValueError, r"accumulation_steps\[1\]"),
        ({"normalize": "yes"}, TypeError, "`normalize`"),
        ({"weight": "words"}, ValueError, "`weight`.*'tokens'.*'words'"),
        ({"weight": 3}, TypeError, "`weight`"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        GradientAccumulator(**arguments)


def test_refused_trainers():
    data, manual = make_batches([1]), Regression()
    manual.automatic_optimization = False
    with pytest.raises(ValueError, match=r"GradientAccumulator\(2\).*accumulate_grad_batches=3"):
        fit(Regression(), data, GradientAccumulator(2), accumulate_grad_batches=3)
    with pytest.raises(ValueError, match="automatic_optimization = False"):
        fit(manual, data, GradientAccumulator(2))
    with pytest.raises(ValueError, match="GradientAccumulationScheduler"):
        fit(Regression(), data, GradientAccumulator(), GradientAccumulationScheduler({0: 2}))
    with pytest.raises((ValueError, RuntimeError), match="more than one"):
        fit(Regression(), data, GradientAccumulator(2), GradientAccumulator(2))


def with_static_graph():
    with pytest.raises(ValueError, match="static_graph=True"):
        fit(Regression(), make_batches([1]), GradientAccumulator(2), ddp={"static_graph": True})


def test_static_graph_is_refused(ranks):
    ranks(2).run(with_static_graph)


class StepsPastTheStrategy(Regression):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.optimizer.step(closure=closure)


def test_an_optimizer_step_that_skips_the_strategy_still_ends_the_window():
    data, model = make_batches([1, 5, 2, 9, 3]), StepsPastTheStrategy()
    fit(model, data, GradientAccumulator(2, weight="samples"))
    assert_same_weights(model, train_by_big_batches(windows_of(data, 2))[0])


class TakesAnIterator(Regression):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


@pytest.mark.filterwarnings("ignore:You are using the `dataloader_iter` step flavor")
def test_dataloader_iter_is_refused():
    with pytest.raises(ValueError, match="dataloader_iter"):
        fit(TakesAnIterator(), make_batches([1, 1]), GradientAccumulator(2))


@pytest.mark.parametrize("fails", [False, True])
def test_the_trainer_is_left_as_it_was_found(fails):
    trainer = make_trainer(callbacks=[GradientAccumulator({0: 2, 1: 3})], max_epochs=2)
    before = set(vars(trainer.strategy))
    with pytest.raises(TypeError) if fails else nullcontext():
        trainer.fit(Regression(), loader(["text"] if fails else make_batches([1, 2])))
    assert trainer.accumulate_grad_batches == 1
    assert not {"training_step", "backward", "optimizer_step"} & (
        set(vars(trainer.strategy)) - before
    )


class Optimized(Regression):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer_class = optimizer

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=0.1)


@pytest.mark.parametrize("optimizer", UNUSUAL)
def test_a_closure_cannot_stand_for_a_window(optimizer):
    model = Optimized(optimizer)
    with pytest.raises(ValueError, match=rf"{optimizer.__name__}.step\(\) .*last micro-batch"):
        fit(model, make_batches([1, 5]), GradientAccumulator(2))
    torch.testing.assert_close(model.net.state_dict(), network().state_dict(), rtol=0, atol=0)


class WindowInClosure(Optimized):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.automatic_optimization = False

    def training_step(self, batch):
        def closure():
            self.zero_grad()
            loss_fn = partial(Regression.training_step, self, batch_idx=0)
            return accumulate(self, batch.split([1, 5]), loss_fn, weight="samples")

        self.optimizers().step(closure)


@pytest.mark.parametrize("optimizer", [TwoPass, torch.optim.LBFGS])
def test_both_fixes_for_a_repeated_closure_work(optimizer):
    data, models = make_batches([6, 6]), [Optimized(optimizer), WindowInClosure(optimizer)]
    fit(expected := Optimized(optimizer), data)
    fit(models[0], data, GradientAccumulator(1, weight="samples"))
    fit(models[1], data)
    for model in models:
        assert_same_weights(model, expected.net, 1e-9)
