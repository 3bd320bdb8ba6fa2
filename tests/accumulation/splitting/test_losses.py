"""Whatever the loss, a split batch has the whole one's gradient, by the cheaper way if it can."""

import copy
import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_efficient.accumulation.splitting.cutting import CannotSplit
from tests.accumulation.splitting.steps import (
    WIDTH,
    Rows,
    Step,
    assert_exact,
    batches,
    contrast,
    encoder,
    entropy,
    info_nce,
    sees_whole,
    train,
)


def each(model, batch):
    return F.cross_entropy(model.net(batch["x"]), batch["y"], reduction="none")


def masked(model, batch):
    return model.net(batch["tokens"]).square().mean(-1) * batch["mask"]


def siglip(model, batch):
    scores = model.net(batch["x"]) @ model.net(batch["other"]).T
    return -F.logsigmoid((2 * torch.eye(len(scores)) - 1) * scores).sum() / len(scores)


def preference(model, batch):
    chosen, rejected = model.net(batch["x"])[:, 0].chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def advantages(model, batch):
    rewards = batch["other"][:, 0]
    return (each(model, batch) * (rewards - rewards.mean()) / (rewards.std() + 1e-8)).mean()


def mixup(model, batch):
    order = torch.randperm(len(batch["x"]))
    scores = model.net(0.7 * batch["x"] + 0.3 * batch["x"][order])
    return 0.7 * F.cross_entropy(scores, batch["y"]) + 0.3 * F.cross_entropy(
        scores, batch["y"][order]
    )


class JoinsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, auxiliary):
        return hidden.clone()

    @staticmethod
    def backward(ctx, incoming):
        return incoming, incoming.new_ones(())


def auxiliary(model, batch):
    hidden = model.net(batch["x"])
    return F.cross_entropy(JoinsInBackward.apply(hidden, 0.01 * hidden.square().mean()), batch["y"])


def triplets(model, batch):
    """It is a plain mean unless two samples have one label."""
    codes, same = model.net(batch["x"]), batch["y"][:, None] == batch["y"]
    pulls = (codes[:, None] - codes.roll(1, 1)).square().sum(-1) * same.triu(1)
    return F.cross_entropy(codes, batch["y"]) + pulls.sum() / len(codes)


ADDING_UP = {
    "mean": entropy,
    "clamped mask": lambda m, b: masked(m, b).sum() / b["mask"].sum().clamp(min=1),
    "sum": lambda m, b: each(m, b).sum(),
    "items in the batch": lambda m, b: masked(m, b).sum() / b["items"],
    "times a reciprocal": lambda m, b: each(m, b).sum() * (1 / len(b["y"])),
    "mean times its count": lambda m, b: each(m, b).mean() * len(b["y"]),
    "weight decay": lambda m, b: entropy(m, b) + 0.01 * m.net[0].weight.square().sum(),
    "squeezed": lambda m, b: m.net(b["x"]).squeeze().mean(dim=1).square().mean(),
}
MIXING = {
    "InfoNCE": info_nce,
    "SigLIP": siglip,
    "preference": preference,
    "RMSE": lambda m, b: F.mse_loss(m.net(b["x"]), b["other"]).sqrt(),
    "advantages": advantages,
    "mixup": mixup,
    "auxiliary in backward": auxiliary,
    "groups of four": lambda m, b: each(m, b).view(-1, 4).logsumexp(1).mean(),
    "pairs in turn": lambda m, b: each(m, b).view(-1, 2).prod(1).mean(),
    "hardest": lambda m, b: each(m, b).topk(max(len(b["y"]) // 2, 1)).values.mean(),
    "two divisors": lambda m, b: entropy(m, b) + masked(m, b).sum() / b["mask"].sum().clamp(min=1),
    "hidden divisor": lambda m, b: (masked(m, b) * (1 / b["mask"].sum().clamp(min=1))).sum(),
    "a sum with weight decay": lambda m, b: each(m, b).sum() + m.net[0].weight.square().sum(),
    "same labels": triplets,
}


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow), 5])
@pytest.mark.parametrize("name", [*ADDING_UP, *MIXING])
def test_known_losses(name, size):
    if (name, size) == ("squeezed", 1):
        with pytest.raises(IndexError, match=r"splitting caused this.*`split=lambda"):
            train(Step(ADDING_UP[name]), batches(12), size)
        return
    model = assert_exact(Step((ADDING_UP | MIXING)[name]), batches(12, 8, 12), size)
    assert sees_whole(model) == (name in MIXING)
    assert Rows.most <= max(size, 3 if name == "squeezed" else 2)  # what the check needs


@pytest.mark.sweep
@pytest.mark.parametrize("weight", ["auto", None, "samples", lambda batch: 1 + batch["y"][0]])
@pytest.mark.parametrize("name", [*ADDING_UP, "InfoNCE"])
def test_a_window_weighs_a_split_batch_as_it_would_the_whole(name, weight):
    model, data = Step((ADDING_UP | MIXING)[name]), batches(12, 6, 8, 10)
    settings = {"length": 2, "accumulator": {"weight": weight}}
    whole, parts = train(model, data, None, **settings), train(model, data, 4, **settings)
    torch.testing.assert_close(parts.gradients, whole.gradients, rtol=1e-9, atol=1e-11)


def in_the_batch(model, batch):
    return masked(model, batch).sum() / batch["items"]


def items(batch):
    return batch["items"]


WITH_A_COUNT = {  # each with what a batch weighs
    "beside a masked mean": (
        lambda m, b: each(m, b).mean() * len(b["y"]) + 0.05 * in_the_batch(m, b),
        items,
    ),
    "of labels": (lambda m, b: entropy(m, b) * len(b["y"]) + in_the_batch(m, b), items),
    "beside a sum": (
        lambda m, b: 9.5 * masked(m, b).sum() + each(m, b).mean() * len(b["y"]),
        lambda batch: 1,
    ),
    "as a reciprocal": (
        lambda m, b: 0.1 * each(m, b).mean() + masked(m, b).sum() * (1 / len(b["y"])),
        lambda batch: len(batch["y"]),
    ),
    "of a mask": (
        lambda m, b: masked(m, b).sum() / (count := b["mask"].sum().clamp(min=1)) * count,
        lambda batch: 1,
    ),
    "by chance": (
        lambda m, b: entropy(m, b) + 12 * m.net(b["x"]).square().mean(),
        lambda batch: len(batch["y"]),
    ),
}


@pytest.mark.parametrize("size", [None, pytest.param(1, marks=pytest.mark.slow), 6, 12])
@pytest.mark.parametrize("name", WITH_A_COUNT)
def test_a_factor_that_is_a_count_does_not_choose_the_main_term(name, size):
    (loss, weight), data = WITH_A_COUNT[name], batches(12, 4, 24, 8)
    true = copy.deepcopy(model := Step(loss))
    (sum(weight(x) * loss(true, x) for x in data) / sum(map(weight, data))).backward()
    model = train(model, data, size, length=4)
    assert sees_whole(model, 2) == (size is None)
    torch.testing.assert_close(model.gradients, [{k: x.grad for k, x in true.named_parameters()}])


@pytest.mark.parametrize("other", ["sum", "items in the batch"])
def test_tasks_that_take_turns_and_add_up_in_different_ways(other):
    def loss(model, batch):
        return ADDING_UP[other if model.global_step % 2 else "clamped mask"](model, batch)

    model = assert_exact(Step(loss), batches(*[8] * 5), 4)
    assert sees_whole(model) == (other != "sum")


def spread(model, batch):
    return model.net(batch["x"]).var(0, correction=0).mean()


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_faint_term_is_caught_in_spite_of_rounding_and_dropout(precision, size):
    def run(factor):
        model = Step(lambda m, b: entropy(m, b) + factor * spread(m, b), net=encoder(nn.Dropout()))
        return train(model.float(), batches(12, dtype=torch.float32), size, precision=precision)

    assert sees_whole(run(1e-3))
    assert not sees_whole(run(0.0))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.3, batch_first=True)
        self.memory = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.3, batch_first=True)
        self.generator = torch.Generator()

    def forward(self, x):
        x = self.memory(self.layer(x))[0]
        x = x * x.new_empty(len(x), 1, 1).bernoulli_(0.8)  # stochastic depth
        return x + torch.randn(x.shape, generator=self.generator).to(x.device)


RANDOM = {
    "layers": lambda m, b: m.net(b["tokens"]).square().mean(),
    "diffusion": lambda m, b: F.mse_loss(
        m.net(b["tokens"] * torch.rand_like(b["x"][:, 0])[:, None, None]),
        torch.randn_like(b["tokens"]) * torch.randint(1, 9, (len(b["x"]), 1, 1)).to(m.device),
    ),
    "masking": lambda m, b: (
        m.net(b["tokens"]).square() * torch.bernoulli(b["tokens"].sigmoid())
    ).mean(),
    "sampling": lambda m, b: F.cross_entropy(
        m.net(b["tokens"])[:, 0], torch.multinomial(b["x"].softmax(1), 1)[:, 0]
    ),
    "for the batch": lambda m, b: (m.net(b["tokens"]) * random.random() * torch.rand(())).mean(),
}


@pytest.mark.parametrize("loss", RANDOM.values(), ids=RANDOM)
def test_randomness_raises_no_false_alarm(loss, device):
    model = Step(loss, net=Attending())
    model = train(model, batches(12, 12, dtype=torch.float32), 4, accelerator=device)
    assert model.step_rows == [[4, 4, 4]] * 2


DRAWS = {
    "Python": lambda: random.randint(1, 4),
    "NumPy": lambda: np.random.randint(1, 5),
    "torch": lambda: int(torch.randint(1, 5, ())),
    "torch, with a dimension": lambda: int(torch.empty(1).uniform_(1, 5)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_all_parts_share_what_the_step_draws_once_for_its_batch(name):
    class Seeding(Step):
        def on_train_start(self):
            random.seed(0), np.random.seed(0)

    def loss(model, batch):
        model.log("length", float(length := DRAWS[name]()))
        return model.net(batch["tokens"][:, :length]).square().mean()

    assert not sees_whole(assert_exact(Seeding(loss), batches(*[9] * 5), 3))


def test_the_check_leaves_no_trace():
    model = Step(RANDOM["sampling"], net=Attending())

    def run(exact):
        random.seed(0)
        return train(model, batches(9, 7, dtype=torch.float32), 3, accumulator={"exact": exact})

    torch.testing.assert_close(run(True).gradients, run(False).gradients, rtol=0, atol=0)


def test_a_step_that_adds_up_runs_once_for_each_of_its_even_parts():
    class Counter:
        __slots__ = ()  # so that no rehearsal rewinds it

        def __call__(self, model, batch):
            rows.append((model.global_step, len(batch["y"])))
            return entropy(model, batch)

    rows = []
    train(Step(Counter()), batches(*[17] * 10), 8)
    assert [each for each in rows if each[0]] == [(at, n) for at in range(1, 10) for n in (6, 6, 5)]
    assert max(size for _, size in rows) == 6


def thawing(model, batch):
    model.net[0].requires_grad_(model.global_step >= 6)
    return entropy(model, batch) + model.net[0](batch["x"]).mean(0).square().sum()


LATE = {
    "a branch": lambda m, b: entropy(m, b) + (1e-3 * spread(m, b) if m.global_step >= 6 else 0),
    "a factor": lambda m, b: entropy(m, b) + 1e-3 * max(m.global_step - 5, 0) * spread(m, b),
    "a tensor": lambda m, b: entropy(m, b) + torch.tensor(m.global_step // 6) * spread(m, b),
    "the inputs": lambda m, b: (mixup if m.global_step >= 6 else entropy)(m, b),
    "a sum": lambda m, b: each(m, b).sum() if m.global_step >= 6 else entropy(m, b),
}


@pytest.mark.parametrize("name", LATE)
def test_a_change_at_step_6_is_exact_from_that_step_on(name, caplog):
    with caplog.at_level(logging.INFO):
        model = assert_exact(Step(LATE[name]), batches(*[8] * 8), 4)
    mixes = name != "a sum"
    assert [sees_whole(model, step) for step in range(8)] == [False] * 6 + [mixes] * 2
    assert ("it will see each batch whole" in caplog.text) == mixes


@pytest.mark.parametrize("name", ["two divisors", "hidden divisor"])
def test_padding_that_begins_later(name):
    data = batches(8, 8, 8, 8)
    for batch in data[:2]:
        batch["mask"][:] = True
    data[2]["mask"][:4], data[2]["mask"][4:, 1:] = True, False  # so each part is even in itself
    model = assert_exact(Step(MIXING[name]), data, 4)
    assert [sees_whole(model, step) for step in range(4)] == [False, False, True, True]


def test_a_branch_that_some_batches_take_by_chance():
    def sometimes(model, batch):
        return (mixup if random.random() < 0.3 else entropy)(model, batch)

    class Seeding(Step):
        def on_train_start(self):
            random.seed(0)  # which draws 0.84, 0.76, 0.42 and 0.26

    model = assert_exact(Seeding(sometimes), batches(*[8] * 5), 4)
    assert [sees_whole(model, step) for step in range(5)] == [False] * 3 + [True] * 2


def test_a_branch_that_only_a_later_part_takes_by_chance():
    def sometimes(model, batch):
        is_mixed = min(random.random() for _ in batch["y"]) < 0.1
        return (info_nce if is_mixed else entropy)(model, batch)

    class Seeding(Step):
        def on_train_start(self):
            random.seed(28)  # whose first draw below 0.1 is for the second batch's second part

    model = assert_exact(Seeding(sometimes), batches(8, 8), 4)
    assert model.step_rows == [[4, 4], [8]]


def test_numbers_that_a_loop_draws_for_each_sample_are_not_shared():
    def loss(model, batch):
        return sum(each.mean() * torch.rand(()) for each in model.net(batch["x"]))

    assert_exact(Step(loss), batches(8, 8), 4)


def test_a_term_that_weights_of_zero_hide_at_first():
    net = encoder()
    nn.init.zeros_(net[-1].weight)
    assert_exact(Step(lambda m, b: entropy(m, b) + spread(m, b), net=net), batches(8, 8, 8), 4)


def centring(model, batch):
    loss = entropy(model, batch)
    model.net.centre.lerp_(batch["x"].mean(0), 0.1)
    return loss


def averaging(model, batch):
    model.teacher[0].weight.data.lerp_(model.net[0].weight.data, 0.1)
    return F.mse_loss(model.net(batch["x"]), model.teacher(batch["other"]))


@pytest.mark.parametrize("loss", [centring, averaging])
def test_a_step_that_updates_state_does_so_once_for_each_batch(loss):
    model = Step(loss, net=encoder(), teacher=encoder().requires_grad_(False))
    model.net.register_buffer("centre", torch.zeros(WIDTH, dtype=torch.float64))
    assert_exact(model, batches(8, 8), 4)


def logging_much(model, batch):
    scores, tokens = model.net(batch["x"]), masked(model, batch)
    loss, count = tokens.sum() / batch["mask"].sum().clamp(min=1), batch["mask"].sum()
    right = scores.argmax(1) == batch["y"]
    model.log_dict(
        {"count": count.float(), "right": right.sum().float(), "rows": 1.0 * len(scores)}
    )
    model.log_dict({"accuracy": right.float().mean(), "top": scores.max(), "low": scores.min()})
    model.log_dict({"perplexity": loss.exp(), "root": loss.sqrt(), "norm": scores.norm()})
    model.log_dict({"loss": loss, "rate": 0.5, "step": float(model.global_step)})
    model.log("by tokens", tokens.sum() / count.clamp(min=1), on_epoch=True, batch_size=int(count))
    return loss


@pytest.mark.parametrize("size", [1, 3, 6])
@pytest.mark.sweep
def test_logs_are_the_whole_batchs(size):
    model = assert_exact(Step(logging_much), batches(12, 11, 12, 9), size)
    assert not sees_whole(model)


def test_a_log_that_parts_cannot_give_is_computed_on_the_whole_batch():
    def loss(model, batch):
        model.log("median", (losses := each(model, batch)).median())
        return losses.mean()

    assert_exact(Step(loss), batches(12, 12), 4)
    assert Rows.most == 4


def test_without_exactness_each_part_is_a_batch_of_its_own():
    (batch,) = batches(8)
    model = Step(info_nce, net=encoder(nn.BatchNorm1d(32)))
    parts = train(model, [batch], 4, accumulator={"exact": False})
    halves = [
        {name: x[rows] for name, x in batch.items() if x.ndim} for rows in (range(4), range(4, 8))
    ]
    window = train(model, halves, None, length=2)
    torch.testing.assert_close(parts.state_dict(), window.state_dict())


class Composed(nn.Module):
    """A model of random layers, of which some cannot run in parts."""

    def __init__(self, draw):
        super().__init__()
        kinds = [
            lambda: nn.Linear(WIDTH, WIDTH),
            lambda: nn.LayerNorm(WIDTH),
            lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, 0, batch_first=True),
            lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, 0),  # whose time is our batch
            lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
            lambda: nn.BatchNorm1d(4),
            lambda: encoder(watched=False),
        ]
        chosen = draw.choices(kinds, [3, 2, 3, 1, 1, 1, 3], k=draw.randint(1, 3))
        self.mixes = any(kind in (kinds[3], kinds[5]) for kind in chosen)
        self.body = nn.Sequential(encoder(watched=False), *(kind() for kind in chosen)).double()

    def forward(self, x):
        is_flat = x.ndim == 2
        x = self.body(x[:, None] * torch.arange(1, 5)[:, None] / 4 if is_flat else x)
        return x.mean(1) if is_flat else x


@pytest.mark.slow
def test_generated_steps(request):
    terms = ADDING_UP | MIXING | {"two towers": lambda m, b: contrast(m.net(b["x"]), m.two(b["x"]))}
    for name in "weight decay", "a sum with weight decay", "squeezed":
        del terms[name]
    refused, seeds = [], range(request.config.getoption("--seeds") or 17)
    for seed in seeds:
        draw = random.Random(seed)
        torch.manual_seed(seed)
        names = draw.sample([x for x in terms if seed % 2 or x in ADDING_UP], draw.randint(1, 3))
        parts = [
            (terms[name], draw.choice([1, 0.3, 1e-3]), draw.choice([0, 0, 1])) for name in names
        ]

        def loss(model, batch, parts=parts):
            on = (
                factor * term(model, batch) for term, factor, at in parts if model.global_step >= at
            )
            return sum(on, parts[0][0](model, batch))

        model = Step(loss, net=Composed(draw), two=Composed(draw))
        data = batches(*draw.choices([4, 8, 12], k=3), seed=seed)
        try:
            assert_exact(model, data, draw.randint(1, 7), length=draw.choice([1, 1, 3]))
        except Exception as error:
            error.add_note(f"Seed {seed}: {names}")
            if not isinstance(error, CannotSplit) or "mixes the batch's samples" not in str(error):
                raise
            assert model.net.mixes or (model.two.mixes and "two towers" in names), seed
            refused.append(seed)
    assert len(refused) <= len(seeds) / 8, refused
