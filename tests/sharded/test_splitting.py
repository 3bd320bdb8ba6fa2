"""Batches of a sharded model in parts, against the whole in one unsharded process."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from lightning_efficient import ActivationCheckpointing, GradientAccumulator
from lightning_efficient._shared.context import context_of
from tests.sharded.models import HYBRID, SHARDS, Network, Sharded, batch_of, run, sharded_trainer
from tests.sharded.windows import assert_close, fit, own, tokens, trained, windows_of
from tests.trainers import loader


class Recording(Sharded):
    def on_fit_start(self):
        self.sizes, self.logged = [], []

    def training_step(self, batch):
        self.sizes.append(len(batch["labels"]))
        loss = self.network({"labels": batch.pop("labels"), "inputs": batch["inputs"]})
        self.log("samples", float(self.sizes[-1]), reduce_fx="sum")
        self.log("loss", loss)
        return {"loss": loss, "inputs": batch["inputs"]}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        metrics = self.trainer.callback_metrics
        self.logged.append((metrics["samples"].item(), metrics["loss"], outputs["inputs"]))


def split_batches(shape, weight, normalize, setting):
    """Ranks hold 2 to 5 samples, so that in parts of 1 some must repeat one."""
    arithmetic = {"weight": "tokens" if callable(weight) else weight, "normalize": normalize}
    size = 2 if weight == "samples" else 1
    accumulator = GradientAccumulator(
        2, weight=weight, normalize=normalize, micro_batch_size=size, reduce_scatter=setting
    )
    model = Recording(shape, lr=0.02)
    weights = fit(model, own(3), accumulator)
    assert_close(weights, trained(windows_of(3, 2), lr=0.02, **arithmetic))
    assert max(model.sizes) == size
    for batch, (samples, _, inputs) in zip(own(3), model.logged, strict=True):
        assert samples == len(batch["labels"])
        assert inputs.equal(batch["inputs"])
    assert_close(model.logged[0][1], Network()(own(1)[0]).detach())
    return len(model.sizes), sum(model.sizes) - sum(len(each["labels"]) for each in own(3))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "weight", "normalize", "setting"),
    [
        (SHARDS, None, True, "window"),
        (SHARDS, "samples", False, "micro_batch"),
        (SHARDS, tokens, False, "window"),
        (HYBRID, None, True, "micro_batch"),
        (HYBRID, "tokens", True, "window"),
    ],
)
def test_parts_add_up_to_the_big_batch(ranks, shape, weight, normalize, setting):
    counts, repeats = zip(
        *run(ranks, shape, split_batches, weight, normalize, setting), strict=True
    )
    assert len(set(counts)) == 1
    assert any(repeats) == (weight != "samples")  # only where no part could be cut smaller


class Shifted(Sharded):
    def training_step(self, batch):
        return self.network(shifted(batch))


def shifted(batch):
    return {"inputs": batch["inputs"][:, :-1], "labels": batch["labels"][:, 1:]}


class Masking(Sharded):
    def training_step(self, batch):
        return self.network(batch | {"labels": batch["labels"].where(batch["inputs"] > 3, -100)})


class Doubling(Callback):
    def on_before_backward(self, trainer, pl_module, loss):
        loss.mul_(2)


class TooLarge(Sharded):
    def training_step(self, batch):
        return torch.empty(2**60, dtype=torch.uint8)


def split_other_losses(shape):
    windows = [[*map(shifted, each)] for each in windows_of(2, 1)]
    for weight, true_weight in (None, None), ("auto", "tokens"):
        accumulator = GradientAccumulator(weight=weight, micro_batch_size=2)
        assert_close(fit(Shifted(shape), own(2), accumulator), trained(windows, weight=true_weight))

    def fails(error, message, model, *callbacks, size=2):
        trainer = sharded_trainer(
            callbacks=[GradientAccumulator(weight=None, micro_batch_size=size), *callbacks]
        )
        with pytest.raises(error, match=message):
            trainer.fit(model, loader([batch_of(0, dist.get_rank(), 1 + 5 * dist.get_rank())]))
        assert trainer.global_step == 0

    fails(ValueError, "each part's share.*weight='auto'", Masking(shape))
    fails(RuntimeError, "only the last part", Sharded(shape), Doubling())
    with pytest.warns(UserWarning, match="memory_budget"):
        fails(torch.OutOfMemoryError, "cannot start a batch over", TooLarge(shape), size="auto")


def test_what_cannot_be_split_exactly_fails_on_all_ranks(ranks):
    run(ranks, SHARDS, split_other_losses)


class Joining(Sharded):
    """From step ``start`` on, its loss is ``join`` of the mean and the number of labels."""

    def __init__(self, shape, join, start=0):
        super().__init__(shape, lr=0.02)
        self.join, self.start = join, start

    def training_step(self, batch):
        loss = self.network(batch)
        return self.join(loss, tokens(batch)) if self.global_step >= self.start else loss


def split_steps_that_are_no_mean(shape):
    def train(size, join, start=0, exact=True):
        data = [batch_of(step, dist.get_rank(), 4 + dist.get_rank()) for step in range(3)]
        accumulator = GradientAccumulator(micro_batch_size=size, exact=exact)
        return fit(Joining(shape, join, start), data, accumulator)

    def root(loss, _):
        return loss.sqrt() if dist.get_rank() else loss

    assert_close(train(2, torch.mul), train(None, torch.mul))
    for start in 0, 1:
        with pytest.raises(ValueError, match=r"does not add up.*FSDP2.*exact=False"):
            train(2, root, start)
    with pytest.raises(ValueError, match=r"divided by.*FSDP2|another rank"):
        train(2, torch.mul, 1)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(train(2, root, exact=False), train(None, root))


@pytest.mark.slow
def test_a_step_that_does_not_add_up_on_one_rank_is_refused_on_all(ranks):
    run(ranks, SHARDS, split_steps_that_are_no_mean)


class Planned(Recording):
    def on_before_optimizer_step(self, optimizer):
        self.footprints = context_of(self).footprints()


def split_to_a_budget(shape):
    batches = [[batch_of(0, rank, 100 + 300 * rank) for rank in range(2)]]
    model, budget = Planned(shape), ActivationCheckpointing(memory_budget=150_000)
    accumulator = GradientAccumulator(
        micro_batch_size="auto", weight="tokens", reduce_scatter="window"
    )
    weights = fit(model, [dict(batches[0][dist.get_rank()])], accumulator, budget)
    assert_close(weights, trained(batches))
    assert budget.plan.micro_batch_size < 400
    assert max(model.sizes[-2:]) <= budget.plan.micro_batch_size
    whole = sum(each.nbytes for each in Network().parameters() if each.requires_grad)
    assert [each.in_backward for each in model.footprints.values()] == [whole]


def test_a_budget_chooses_the_size(ranks):
    run(ranks, SHARDS, split_to_a_budget)
