"""A batch in parts gives what the whole batch gives."""

import importlib
import random
import weakref
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.activation_referee import peak_bytes
from lightning_efficient import GradientAccumulator
from lightning_efficient.accumulation.splitting.cutting import split_batch
from tests.accumulation.regression import (
    Regression,
    assert_same_weights,
    fit,
    make_batches,
    mean_of_means,
    merged_windows,
    own,
    sample_losses,
    train_by_big_batches,
    windows_of,
)
from tests.accumulation.test_exactness import CountReductions
from tests.trainers import NAMESPACES, MemoryLogger

Pair = namedtuple("Pair", "inputs labels")


@dataclass(frozen=True)
class Record:
    rows: torch.Tensor
    source: str


FORMS = {
    "tensor": lambda x: x,
    "collated": lambda x: [x, x[:, 0], tuple(map(str, x))],
    "named": lambda x: Pair(x, x.numpy()),
    "nested": lambda x: {"views": [x, -x], "meta": {"text": [*map(str, x)], "k": torch.tensor(2)}},
    "dataclass": lambda x: Record(x, "web"),
    "strings": lambda x: [*map(str, x)],
    "ragged": lambda x: {"ids": [[1] * int(row[0]) for row in x], "mask": None, "extra": []},
    "records": lambda x: [{"text": str(row)} for row in x],
}


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_part_looks_like_a_smaller_batch(form, rows):
    x, size = torch.arange(rows * 3).view(rows, 3), rows // 2
    parts, pieces = split_batch(form(x), size, None), x.split(size)
    assert repr(parts) == repr([type(parts[0])(form(each), len(each)) for each in pieces])


def test_a_batch_encoding_keeps_its_methods():
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
    for tensors in ("pt", None):
        whole = tokenizer(["b", "a b", "b b b"], padding=bool(tensors), return_tensors=tensors)
        first, second = (part.batch for part in split_batch(whole, 2, None))
        assert (len(first.input_ids), len(whole.input_ids)) == (2, 3)
        assert np.array_equal(second.input_ids, [[1, 1, 1]])
        assert second.tokens(0) == ["b"] * 3


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.ones(4), "w": torch.ones(3)}, r"batch\['x'\] has length 4, but batch\['w'\]"),
        (7, "int has no rows"),
    ],
)
def test_a_batch_of_unclear_size_asks_for_a_function(batch, message):
    with pytest.raises(ValueError, match=f"{message}.*`split=lambda"):
        fit(Regression(), [batch], GradientAccumulator(micro_batch_size=2))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"micro_batch_size": 0}, ValueError),
        ({"micro_batch_size": 2.0}, TypeError),
        ({"micro_batch_size": "half"}, ValueError),
        ({"micro_batch_size": True}, TypeError),
        ({"micro_batch_size": 2, "split": "rows"}, TypeError),
        ({"split": torch.split}, ValueError),
        ({"micro_batch_size": 2, "exact": "no"}, TypeError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error, match=f"`{[*arguments][-1]}`"):
        GradientAccumulator(**arguments)


@pytest.mark.parametrize("weight", [None, "samples"])
def test_a_split_function_for_batches_that_lie_across(weight):
    class Across(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.T, batch_idx)

    data, model = make_batches([7, 2, 4]), Across()
    splitting = {"micro_batch_size": 3, "split": lambda batch, size: batch.split(size, dim=1)}
    fit(model, [each.T for each in data], GradientAccumulator(2, weight=weight, **splitting))
    assert_same_weights(
        model, train_by_big_batches(windows_of(data, 2), weight or mean_of_means)[0]
    )


class Tagger:
    """Padded labels, a layer that only some rows use, and hooks that are not linear."""

    def __init__(self, loss="mean"):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(6, 4, dtype=torch.float64)
        self.head, self.rare = nn.Linear(4, 3).double(), nn.Linear(4, 4).double()
        self.loss, self.gradients, self.sizes = loss, [], []

    def training_step(self, batch, batch_idx):
        self.sizes.append(len(batch["ids"]))
        hidden, labels = self.table(batch["ids"]), batch["labels"]
        if (is_rare := batch["ids"][:, :1, None] == 0).any():
            hidden = hidden + self.rare(hidden) * is_rare
        logits = self.head(hidden).transpose(1, 2)
        if self.loss == "by hand":
            return F.cross_entropy(logits, labels, reduction="none").sum() / (labels >= 0).sum()
        if callable(self.loss):
            return self.loss(logits, labels)
        return F.cross_entropy(logits, labels, reduction=self.loss)

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(
            [None if p.grad is None else p.grad.clone() for p in self.parameters()]
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def tagger(namespace=NAMESPACES[0], **settings):
    base = importlib.import_module(namespace).LightningModule
    return type("Model", (Tagger, base), {})(**settings)


def tagged(sizes, seed=0):
    torch.manual_seed(seed)
    batches = []
    for size in sizes:
        lengths = torch.randint(1, 6, (size, 1)) * (torch.rand(size, 1) < 0.7)
        lengths[-1] = 3
        labels = torch.randint(3, (size, 5)).masked_fill(torch.arange(5) >= lengths, -100)
        batches.append({"ids": torch.randint(6, (size, 5)), "labels": labels})
    return batches


def count_labels(batch):
    return (batch["labels"] >= 0).sum()


WEIGHTS = [
    ("mean", None),
    ("mean", "samples"),
    ("mean", "tokens"),
    ("by hand", "tokens"),
    ("by hand", None),
    (lambda x, y: F.mse_loss(x[:, 0][y >= 0], y[y >= 0].double()), "auto"),
    ("sum", "samples"),
    ("by hand", count_labels),
    ("sum", lambda batch: 1),
]


@pytest.mark.sweep
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("loss", "weight"), WEIGHTS)
def test_any_weight_gives_the_gradient_of_whole_batches(loss, weight, normalize):
    def train(size):
        model, logger = tagger(NAMESPACES[normalize], loss=loss), MemoryLogger()
        accumulator = GradientAccumulator(
            2, normalize=normalize, weight=weight, micro_batch_size=size
        )
        settings = {"logger": logger, "log_every_n_steps": 1}
        fit(
            model, tagged([7, 2, 9, 4, 5]), accumulator, namespace=NAMESPACES[normalize], **settings
        )
        return model, logger.history

    whole, tags = train(None)
    for size in (1, 4):
        model, history = train(size)
        assert max(model.sizes) == size
        torch.testing.assert_close(model.gradients, whole.gradients, rtol=1e-11, atol=1e-13)
        assert set(history.pop("accumulation/micro_batch_size").values()) == {size}
        torch.testing.assert_close(history, tags)


def entropy(logits, labels):
    return F.cross_entropy(logits, labels)


HIDDEN = {
    "compiled": lambda: torch.compile(entropy, backend="aot_eager", dynamic=True, fullgraph=True),
    "recomputed": lambda: partial(checkpoint, entropy, use_reentrant=False),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own
@pytest.mark.parametrize("hide", HIDDEN.values(), ids=HIDDEN)
def test_padding_counts_in_a_cross_entropy_that_the_graph_hides(hide):
    whole, parts = tagger(), tagger(loss=hide())
    fit(whole, tagged([8, 8]))
    fit(parts, tagged([8, 8]), GradientAccumulator(micro_batch_size=4))
    torch.testing.assert_close(parts.gradients, whole.gradients, rtol=1e-11, atol=1e-13)


class Kernel(torch.autograd.Function):
    """A third party's loss, which shows no divisor."""

    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits)
        return logits.square().sum()

    @staticmethod
    def backward(ctx, incoming):
        return 2 * incoming * ctx.saved_tensors[0], None


@pytest.mark.parametrize("loss", [lambda x, y: entropy(x, y) + x.square().mean(), Kernel.apply])
@pytest.mark.parametrize("weight", ["auto", None])
def test_a_loss_that_no_one_divisor_suits(loss, weight):
    whole, parts = tagger(loss=loss), tagger(loss=loss)
    fit(whole, tagged([8, 8]))
    fit(parts, tagged([8, 8]), GradientAccumulator(weight=weight, micro_batch_size=4))
    torch.testing.assert_close(parts.gradients, whole.gradients, rtol=1e-11, atol=1e-13)


def test_a_batch_with_an_iterator_is_not_split():
    batches = [batch | {"extra": iter(range(8))} for batch in tagged([8])]
    with pytest.raises(ValueError, match="holds an iterator"):
        fit(tagger(), batches, GradientAccumulator(micro_batch_size=4))


def test_sparse_gradients_and_a_batch_without_labels():
    def train(size):
        model, data = tagger(), tagged([5, 4, 6])
        model.table.sparse = True
        data[1]["labels"].fill_(-100)
        fit(model, data, GradientAccumulator(weight="tokens", micro_batch_size=size))
        assert all(step[0].is_sparse for step in model.gradients)
        return [step[0].to_dense() for step in model.gradients], model.state_dict()

    torch.testing.assert_close(train(2), train(None))


@pytest.mark.parametrize("weight", [None, "tokens"])
def test_a_hugging_face_model_with_padding(weight):
    transformers = pytest.importorskip("transformers")

    class Language(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
            config = transformers.LlamaConfig(vocab_size=6, num_hidden_layers=2, **sizes)
            self.net = transformers.LlamaForCausalLM(config)

        def training_step(self, batch, batch_idx):
            return self.net(batch["ids"], labels=batch["labels"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    whole, parts = Language(), Language()
    fit(whole, tagged([7, 5]))
    fit(parts, tagged([7, 5]), GradientAccumulator(weight=weight, micro_batch_size=2))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict())


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own, at any `self.log`
@pytest.mark.parametrize("size", [2, "auto"])
def test_a_compiled_step_is_not_compiled_again_for_each_batch(size):
    class Logging(Regression):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := sample_losses(self.net, batch).mean())
            return loss

    def count(graph, inputs):
        compiled_at.append(model.global_step)
        return graph

    data, model, compiled_at = make_batches([4] * 4), Logging(), []
    torch.compiler.reset()
    fit(torch.compile(model, backend=count), data, GradientAccumulator(micro_batch_size=size))
    assert set(compiled_at) == {0}
    assert_same_weights(model, train_by_big_batches(windows_of(data, 1))[0])


class Observed(Regression):
    """Notes all that a hook or a logger can see."""

    def __init__(self):
        super().__init__()
        self.error = (
            pytest.importorskip("torchmetrics").MeanAbsoluteError().set_dtype(torch.float64)
        )
        self.events = []
        self.net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        self.net[2].bias.register_post_accumulate_grad_hook(lambda p: self.note(p.grad.clone()))

    def note(self, *values):
        self.events.append(
            [value.detach() if torch.is_tensor(value) else value for value in values]
        )

    def training_step(self, batch, batch_idx):
        losses = sample_losses(self.net, batch)
        self.error(losses.detach(), batch[:, 0])
        self.log("before the penalty", loss := losses.mean())
        loss += 1
        self.log("loss", loss, on_epoch=True)
        self.log("first", batch[:, 0].mean().item(), on_epoch=True, batch_size=len(batch))
        self.log_dict({"error": self.error}, on_epoch=True)
        self.log("worst", losses.max(), reduce_fx="max")
        self.log("rows", float(len(batch)), reduce_fx=torch.sum, on_epoch=True)
        return {
            "loss": loss,
            "each": losses,
            "large": (losses > 1).sum(),
            "ids": batch[:, 1].tolist(),
        }

    def on_before_zero_grad(self, optimizer):
        self.note(1)

    def on_before_backward(self, loss):
        self.note(2, loss)

    def on_after_backward(self):
        self.note(3, self.net[0].weight.grad.clone())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note(4, outputs, batch, self.global_step, self.lr_schedulers().last_epoch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("length", [1, 2])
def test_hooks_outputs_and_logs_see_one_batch(length):
    def observe(size):
        model, logger = Observed(), MemoryLogger()
        accumulator = GradientAccumulator(length, micro_batch_size=size)
        fit(model, make_batches([7, 2, 8, 5]), accumulator, logger=logger, log_every_n_steps=1)
        assert not {"log", "training_step"} & vars(model).keys()
        logger.history.pop("accumulation/micro_batch_size", None)
        return model.events, logger.history

    (events, history), (true_events, true_history) = observe(3), observe(None)
    torch.testing.assert_close(events, true_events)
    torch.testing.assert_close(history, true_history, rtol=1e-5, atol=1e-6)


def test_a_logged_metric_does_not_keep_every_parts_graph():
    class Measuring(Observed):
        def training_step(self, batch, batch_idx):
            self.note(sum(each() is not None for each in saved))
            guesses = self.net(batch[:, :3])[:, 0].exp()  # its backward node holds the result
            saved.append(weakref.ref(guesses.untyped_storage()))
            self.error(guesses, batch[:, 3])
            self.log("error", self.error)
            return sample_losses(self.net, batch).mean()

    saved, model = [], Measuring()
    fit(model, make_batches([8]), GradientAccumulator(micro_batch_size=2))
    assert model.events[:4] == [[0], [1], [1], [1]]  # the metric itself holds the latest


class Picky(Regression):
    """Logs through a collective, and leaves out a part that has a NaN."""

    def training_step(self, batch, batch_idx):
        self.log("rows", float(len(batch)), reduce_fx="sum", sync_dist=True)
        return None if batch.isnan().any() else super().training_step(batch, batch_idx)


def on_ranks(per_rank, length, ddp):
    model, reductions = Picky(), CountReductions()
    model.register_buffer("broadcast", torch.zeros(1))
    accumulator = GradientAccumulator(length, weight="samples", micro_batch_size=3)
    trainer = fit(model, own(per_rank), accumulator, reductions, ddp=ddp)
    return model.net.state_dict(), reductions.count, trainer.callback_metrics["rows"]


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("seed", range(4))
def test_ranks_run_different_numbers_of_parts(ranks, seed):
    random.seed(seed)
    world_size, length = 2 + seed % 2, 1 + seed // 2
    per_rank = [
        make_batches(random.choices([1, 3, 4, 11], k=7), rank) for rank in range(world_size)
    ]
    for batches in per_rank:
        for batch in random.sample(batches, 2):
            batch[0] = torch.nan
    first = {1: 1, 3: 3, 4: 2, 11: 3}  # the samples in the first of a batch's even parts
    kept = [[x[first[len(x)] :] if x.isnan().any() else x for x in batches] for batches in per_rank]
    windows = [window for window in merged_windows(kept, length) if sum(map(len, window))]
    ddp = {"find_unused_parameters": seed in (1, 2), "gradient_as_bucket_view": seed > 1}
    for weights, reductions, rows in ranks(world_size).run(on_ranks, per_rank, length, ddp):
        expected = train_by_big_batches(windows)[0].state_dict()
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)
        assert (reductions, rows) == (len(windows), sum(len(each[-1]) for each in per_rank))


def test_a_second_order_backward_pass_is_refused():
    class SecondOrder(Regression):
        def backward(self, loss):
            torch.autograd.grad(loss, list(self.parameters()), create_graph=True)

    with pytest.raises(RuntimeError, match="one plain backward pass"):
        fit(SecondOrder(), make_batches([4]), GradientAccumulator(micro_batch_size=2))


def test_a_closure_can_repeat_a_split_batch():
    class Searching(Regression):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    data, whole, parts = make_batches([7, 5]), Searching(), Searching()
    fit(whole, data)
    fit(parts, data, GradientAccumulator(micro_batch_size=2))
    assert_same_weights(parts, whole.net, 1e-9)


class Wide(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(
            *(m for _ in range(8) for m in (nn.Linear(width, width), nn.Tanh()))
        )

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.net(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(("rows", "width", "most"), [(4096, 16, 0.27), (4, 256, 1.15)])
def test_parts_shrink_activations_and_hold_one_set_of_gradients(rows, width, most):
    def peak(size):
        model, data = Wide(width), [torch.ones(rows, width)] * 2
        return peak_bytes(lambda: fit(model, data, GradientAccumulator(micro_batch_size=size)))

    assert peak(rows // 4) < most * peak(None)
