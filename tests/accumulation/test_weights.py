"""What "samples", "tokens" and a function count."""

import copy
import math

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from lightning_efficient import GradientAccumulator
from tests.accumulation.regression import Regression, fit, make_batches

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
        logits = getattr(logits, "logits", logits)
        if shift:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return loss(logits.flatten(0, 1), labels.flatten())

    return compute


def by_hand(logits, labels):
    losses = -logits.log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (losses * (labels != -100)).sum() / (labels != -100).sum()


def llama():
    return hugging_face("llama", AutoModelForCausalLM)


def table():
    return nn.Embedding(VOCABULARY, VOCABULARY)


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (llama, own_loss),
        (llama, from_logits(shift=False)),
        (lambda: hugging_face("bert", AutoModelForMaskedLM), own_loss),
        (table, from_logits(shift=True)),
        (table, from_logits(shift=False)),
        (table, from_logits(shift=False, loss=by_hand)),
        (table, from_logits(shift=True, loss=by_hand)),
        (llama, from_logits(shift=False, loss=by_hand)),
        (table, torch.compile(from_logits(shift=True), backend="eager")),
    ],
)
def test_tokens_give_the_big_batch(build, loss):
    model, batches = build(), padded_batches()
    reference = copy.deepcopy(model)
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    loss(reference, whole).backward()
    fit(Text(model, loss), batches, GradientAccumulator(5, weight="tokens"))
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (table, from_logits(False, lambda z, y: F.cross_entropy(z, y.relu(), ignore_index=0))),
        (table, from_logits(False, lambda logits, y: F.cross_entropy(logits[:3], y[:3]))),
    ],
)
def test_tokens_say_when_they_cannot_tell(build, loss):
    with pytest.raises(ValueError, match=r"cannot tell.*weight=lambda batch"):
        fit(Text(build(), loss), padded_batches(), GradientAccumulator(5, weight="tokens"))


@pytest.mark.parametrize(
    ("weight", "batch", "error", "message"),
    [
        ("tokens", {"text": torch.ones(2)}, ValueError, "no 'labels'"),
        ("samples", (torch.ones(2), torch.ones(3)), ValueError, r"lengths \[2, 3\]"),
        (lambda _: -1, *make_batches([1]), ValueError, "at least 0, got -1"),
        (lambda _: math.inf, *make_batches([1]), ValueError, "finite"),
        (lambda _: torch.tensor(math.nan), *make_batches([1]), ValueError, "got nan"),
        (lambda _: torch.ones(2), *make_batches([1]), TypeError, "one number"),
    ],
)
def test_unusable_weights(weight, batch, error, message):
    with pytest.raises(error, match=message):
        fit(Regression(), [batch], GradientAccumulator(2, weight=weight))
