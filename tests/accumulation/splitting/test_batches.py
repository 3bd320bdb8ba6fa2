"""Batches that are more than tensors of one length split exactly, run whole, or are refused."""

import pytest
import torch
import torch.nn.functional as F

import lightning_efficient as le
from lightning_efficient.accumulation.splitting.cutting import even_rows
from tests.accumulation.splitting.steps import (
    WIDTH,
    Rows,
    Step,
    assert_exact,
    batches,
    contrast,
    entropy,
    info_nce,
    sees_whole,
    train,
)


def test_parts_are_as_few_and_as_even_as_can_be():
    for total in range(1, 40):
        for size in range(1, 12):
            parts = even_rows(total, size)
            assert [row for part in parts for row in part] == list(range(total))
            assert size >= max(map(len, parts)) <= min(map(len, parts)) + 1
            assert (len(parts) - 1) * size < total


def pictures(x):
    return [
        row.expand(3, 1 + at % 3, WIDTH) * torch.rand(3, 1, 1) for at, row in enumerate(x.unbind())
    ]


def ragged(layout):
    def make(x):
        return torch.nested.as_nested_tensor([each[0] for each in pictures(x)], layout=layout)

    return make, lambda x: torch.stack([each.sum(0) for each in x.unbind()])


KINDS = {
    "images": (pictures, lambda images: torch.stack([each.sum((0, 1)) for each in images])),
    "image tuple": (lambda x: tuple(pictures(x)), lambda x: torch.stack([y[0, 0] for y in x])),
    "targets": (
        lambda x: [{"boxes": each[0]} for each in pictures(x)],
        lambda targets: torch.stack([each["boxes"].sum(0) for each in targets]),
    ),
    "COO": (lambda x: x.relu().to_sparse(), torch.Tensor.to_dense),
    "CSR": (lambda x: x.relu().to_sparse_csr(), torch.Tensor.to_dense),
    "jagged": ragged(torch.jagged),
    "nested": ragged(torch.strided),
}


@pytest.mark.filterwarnings("ignore:Sparse ", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("loss", [entropy, info_nce])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_kinds_of_columns(kind, loss):
    def make():
        torch.manual_seed(0)
        return [batch | {"x": packed(batch["x"])} for batch in batches(7, 3)]

    packed, unpacked = KINDS[kind]
    model = Step(lambda m, b: loss(m, b | {"x": unpacked(b["x"])}))
    assert sees_whole(assert_exact(model, make, 2)) == (loss is info_nce)
    assert Rows.most <= 3  # of a check


def tiled(limit=99):
    """Four texts with eleven tiles of images among them."""

    def loss(model, batch):
        if len(batch["y"]) > limit:
            raise torch.OutOfMemoryError("No room.")
        owners = torch.arange(len(batch["y"])).repeat_interleave(batch["counts"])
        codes = model.net(batch["x"]).index_add(0, owners, model.net(batch["tiles"]))
        return F.cross_entropy(codes, batch["y"])

    tiles = {"tiles": torch.randn(11, WIDTH).double(), "counts": torch.tensor([3, 1, 5, 2])}
    return Step(loss), [{"x": x["x"], "y": x["y"]} | tiles for x in batches(4, 4)]


def by_texts(batch, size):
    tiles, rows = batch["tiles"].split(batch["counts"].tolist()), len(batch["y"])
    parts = (slice(start, start + size) for start in range(0, rows, size))
    return [{k: x[at] for k, x in batch.items()} | {"tiles": torch.cat(tiles[at])} for at in parts]


@pytest.mark.parametrize("budget", [None, "1GB", "auto"])
def test_auto_trains_a_batch_that_it_could_not_cut(budget):
    pieces = [le.ActivationCheckpointing(["net"], memory_budget=budget)] if budget else []
    assert sees_whole(assert_exact(*tiled(), "auto", *pieces))


def test_such_a_batch_that_does_not_fit_asks_for_a_function_which_works():
    model, data = tiled()
    cramped = Step(tiled(limit=2)[0].loss_of, net=model.net)
    with pytest.raises(torch.OutOfMemoryError, match=r"length 4, but.*length 11.*`split=lambda"):
        train(cramped, data, "auto")
    parts = train(cramped, data, "auto", accumulator={"split": by_texts})
    torch.testing.assert_close(parts.gradients, train(model, data, None).gradients)
    assert parts.step_rows[-1] == [2, 2]


@pytest.mark.parametrize("mixes", [False, True])
def test_a_function_that_keeps_pairs_together_is_checked_on_its_own_parts(mixes):
    def pairs(batch, size):
        rows = torch.arange(len(batch["y"])).view(2, -1).split(size, 1)
        return [{name: batch[name][each.flatten()] for name in "xy"} for each in rows]

    def loss(model, batch):
        chosen, rejected = model.net(batch["x"]).chunk(2)
        return contrast(chosen, rejected) if mixes else -F.logsigmoid(chosen - rejected).mean()

    parts = assert_exact(Step(loss), batches(12, 8), 2, accumulator={"split": pairs})
    assert sees_whole(parts) == mixes
