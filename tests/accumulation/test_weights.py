"""What "samples", "tokens" and a function count."""

import copy
import math
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from lightning_efficient import GradientAccumulator, accumulate
from tests.accumulation.regression import Regression, fit, make_batches, own

VOCABULARY = 11


def padded_batches():
    """Unequal lengths, a fully masked batch, and one whose only label a shift removes."""
    batches = []
    for lengths in ([0, 0], [8, 2], [1, 0], [3, 3], [5, 8]):
        tokens = torch.randint(VOCABULARY, (2, 8))
        padding = torch.arange(8) >= torch.tensor(lengths)[:, None]
        batches.append({"input_ids": tokens, "labels": tokens.masked_fill(padding, -100)})
    return batches


class Text(L.LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def hugging_face(kind, auto_class):
    shape = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, intermediate_size=8, **shape)
    return auto_class.from_config(config).eval()


def own_loss(model, batch):
    return model(**batch).loss


def from_logits(shift, loss=F.cross_entropy):
    def compute(model, batch):
        logits, labels = model(batch["input_ids"]), batch["labels"]
        if shift:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return loss(logits.flatten(0, 1), labels.flatten())

    return compute


def by_hand(logits, labels):
    losses = -logits.log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (losses * (labels != -100)).sum() / (labels != -100).sum()


def on_a_clone(model, batch):
    logits, labels = model(batch["input_ids"])[:, :-1], batch["labels"].clone()[:, 1:]
    return by_hand(logits.flatten(0, 1), labels.flatten())


def in_chunks(logits, labels):
    chunks = zip(logits.split(5), labels.split(5), strict=True)
    total = sum(F.cross_entropy(*chunk, reduction="sum") for chunk in chunks)
    return total / (labels != -100).sum().clamp(min=1)


def with_other_divisions(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=0.1) / 2 + 0 * logits.mean()


def fused(logits, labels):
    options = nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(logits, torch.eye(VOCABULARY), labels, options=options)


def compiled(loss):
    """Unlike "eager", this backend hides the loss's operators from the autograd graph."""
    return torch.compile(loss, backend="aot_eager", fullgraph=True)


weighted = partial(F.cross_entropy, weight=torch.linspace(0.1, 9, VOCABULARY))


def llama():
    return hugging_face("llama", AutoModelForCausalLM)


def table():
    return nn.Embedding(VOCABULARY, VOCABULARY)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (llama, own_loss),
        (lambda: hugging_face("bert", AutoModelForMaskedLM), own_loss),
        (table, from_logits(shift=True)),
        (table, from_logits(shift=True, loss=by_hand)),
        (table, torch.compile(from_logits(shift=True), backend="eager")),
        (table, on_a_clone),
        (table, from_logits(shift=True, loss=in_chunks)),
        (table, from_logits(shift=True, loss=with_other_divisions)),
        (table, from_logits(shift=True, loss=weighted)),
        (table, compiled(from_logits(shift=True, loss=weighted))),
        (table, compiled(from_logits(shift=True, loss=by_hand))),
        pytest.param(
            table,
            from_logits(shift=True, loss=fused),
            marks=pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="older torch"),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The loss adds up means")  # one case has a mean, times zero
def test_tokens_give_the_big_batch(build, loss):
    torch.compiler.reset()  # the cases share one function, which has a limit on recompiling
    assert_gives_the_big_batch(build(), loss, padded_batches())


def assert_gives_the_big_batch(model, loss, batches, weight="tokens"):
    reference, in_a_loop = copy.deepcopy(model), copy.deepcopy(model)
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    loss(reference, whole).backward()
    fit(Text(model, loss), batches, GradientAccumulator(len(batches), weight=weight))
    accumulate(in_a_loop, batches, partial(loss, in_a_loop), weight=weight)
    for trained in (model, in_a_loop):
        for ours, expected in zip(trained.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-4, atol=1e-6)


def of_labels(*rows):
    return [{"input_ids": torch.randint(2, (1, 4)), "labels": torch.tensor([row])} for row in rows]


def test_class_weights():
    loss = from_logits(False, partial(F.cross_entropy, weight=torch.tensor([1.0, 9.0])))
    model, batches = nn.Embedding(2, 2), of_labels([0, 0, 0, 0], [1, 1, 1, 0])
    assert_gives_the_big_batch(model, loss, batches)
    with pytest.warns(UserWarning, match="class weights.*Use `weight='auto'`") as caught:
        fit(Text(model, loss), batches, GradientAccumulator(2, weight="samples"))
    assert sum("class weights" in str(each.message) for each in caught) == 1


def padded_with_zero(logits, labels):
    return F.cross_entropy(logits, labels.masked_fill(labels == 0, -100))


@pytest.mark.parametrize("loss", [partial(F.cross_entropy, ignore_index=0), padded_with_zero])
def test_other_labels_for_padding(loss):
    batches = of_labels([1, 2, 3, 4], [5, 6, 0, 0], [0, 0, 0, 0], [7, 8, 9, 0])
    assert_gives_the_big_batch(table(), from_logits(True, loss), batches)


def with_z_loss(loss, factor=1e-4):
    def compute(logits, labels):
        return loss(logits, labels) + factor * logits.logsumexp(-1).square().mean()

    return from_logits(False, compute)


@pytest.mark.parametrize("loss", [F.cross_entropy, by_hand])
def test_an_auxiliary_mean_is_not_taken_for_a_loss_that_masks_its_own_labels(loss):
    masked = with_z_loss(lambda logits, y: loss(logits, y.masked_fill(y == 0, -100)), factor=1e-7)
    assert_gives_the_big_batch(table(), masked, of_labels([5, 6, 0, 0], [1, 2, 3, 4]), "auto")


def with_a_sequence_loss(logits, labels):
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits[:1], labels[:1])


@pytest.mark.parametrize(
    "loss", [with_z_loss(F.cross_entropy, factor=1), from_logits(False, with_a_sequence_loss)]
)
def test_means_that_no_one_weight_makes_exact_get_a_warning(loss):
    assert_gives_the_big_batch(
        table(), with_z_loss(F.cross_entropy, 1), of_labels([1, 2, 3, 4]) * 2
    )
    batches = of_labels([5, 6, 7, -100], [1, 2, 3, 4], [1, 2, -100, -100])
    with pytest.warns(UserWarning, match="means over different numbers of items") as caught:
        accumulate(model := table(), batches, partial(loss, model), weight="tokens")
    assert len(caught) == 1


def test_a_backward_function_that_runs_none_is_refused():
    with pytest.raises(ValueError, match="ran no backward pass"):
        accumulate(model := table(), [torch.tensor(1)], lambda x: model(x).sum(), backward=abs)


def test_a_loss_inside_a_checkpoint_is_recomputed_only_once():
    def counted(logits, labels):
        calls.append(labels)
        return weighted(logits, labels)

    calls, loss = [], from_logits(True, partial(checkpoint, counted, use_reentrant=False))
    accumulate(model := table(), padded_batches(), partial(loss, model), weight="tokens")
    assert len(calls) == 2 * 5
    assert_gives_the_big_batch(table(), loss, padded_batches())


def test_a_loss_that_begins_to_be_recomputed():
    def loss(model, batch):
        recomputed = partial(checkpoint, weighted, use_reentrant=False)
        return from_logits(True, weighted if batch["labels"][0, 0] == 1 else recomputed)(
            model, batch
        )

    batches = of_labels([1, 2, 3, 4], [5, 6, -100, -100], [7, 8, 9, -100])
    assert_gives_the_big_batch(table(), loss, batches)


def tokens_on_ranks(model, per_rank, device="cpu"):
    model, loss = model.to(device), from_logits(True, F.cross_entropy)
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    window = [{key: value.to(device) for key, value in batch.items()} for batch in own(per_rank)]
    return accumulate(
        ddp, window, partial(loss, ddp), weight="tokens"
    ).cpu(), model.weight.grad.cpu()


def test_tokens_on_ranks(ranks, device):
    model, batches = table(), padded_batches()
    results = ranks(2).run(tokens_on_ranks, model, [batches[:1], batches[1:]], device)
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    (loss := from_logits(True)(model, whole)).backward()
    torch.testing.assert_close(results, [(loss, model.weight.grad)] * 2)


def test_a_compiled_loss_is_watched_on_every_step_and_compiled_once():
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    graphs, model = [], table()
    loss = torch.compile(from_logits(False, padded_with_zero), backend=backend, fullgraph=True)
    batches = of_labels([1, 2, 3, 4], [5, 6, 0, 0], [7, 8, 9, 0])
    accumulate(model, batches, partial(loss, model), weight="tokens")
    assert len(graphs) == 1
    assert_gives_the_big_batch(table(), loss, batches)


@pytest.mark.parametrize(
    ("loss", "pad"),
    [
        (from_logits(False, padded_with_zero), 0),
        (from_logits(True, lambda z, y: by_hand(z, y.masked_fill(y == 0, -100))), 0),
        (from_logits(False, lambda z, y: F.cross_entropy(z, y, reduction="none").mean()), -100),
    ],
)
def test_a_loss_that_counts_otherwise_than_its_labels(loss, pad):
    batches = of_labels([5, 6, pad, pad], [1, 2, 3, 4], [7, 8, 9, pad])
    assert_gives_the_big_batch(table(), loss, batches)


@pytest.mark.parametrize("loss", [partial(F.cross_entropy, reduction="sum"), lambda z, y: z.norm()])
def test_tokens_say_when_they_cannot_tell(loss):
    module = Text(table(), from_logits(False, loss))
    with pytest.raises(ValueError, match=r"cannot tell.*weight=lambda batch"):
        fit(module, padded_batches(), GradientAccumulator(5, weight="tokens"))


@pytest.mark.parametrize(
    ("weight", "batch", "error", "message"),
    [
        ("samples", (torch.ones(2), torch.ones(3)), ValueError, "no one length"),
        (lambda _: -1, *make_batches([1]), ValueError, "at least 0, got -1"),
        (lambda _: math.inf, *make_batches([1]), ValueError, "finite"),
        (lambda _: torch.tensor(math.nan), *make_batches([1]), ValueError, "got nan"),
        (lambda _: torch.ones(2), *make_batches([1]), TypeError, "one number"),
    ],
)
def test_unusable_weights(weight, batch, error, message):
    with pytest.raises(error, match=message):
        fit(Regression(), [batch], GradientAccumulator(2, weight=weight))
