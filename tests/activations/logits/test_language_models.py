"""Hugging Face's causal language models, with their own losses, in chunks and whole.

``python -m tests.activations.logits.test_language_models`` tries all that can be shrunk.
"""

import contextlib
import copy
import warnings
from collections import Counter

import pytest
import torch

from lightning_efficient.activations.logits.head import Head

architectures = pytest.importorskip("tests.activations.architectures")


def outcome(model, is_on):
    """The loss and the gradients, and what built the logits if anything did."""
    head = Head(model := copy.deepcopy(model))
    head.is_on = is_on
    architectures.transformers.set_seed(0)
    ids, mask = torch.randint(2, 4096, (2, 40)), torch.arange(40) < torch.tensor([[40], [29]])
    with head.on_trial(), head.deferring():
        labels = ids.masked_fill(~mask, -100)
        loss = model(input_ids=ids, attention_mask=mask.long(), labels=labels).loss
        loss.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return loss, torch.cat(gradients), "in chunks" if head.is_found else head.obstacle


def compare(model, expected):
    loss, gradient, way = outcome(model, True)
    torch.testing.assert_close(loss, expected[0])
    assert (gradient - expected[1]).norm() <= 1e-5 * expected[1].norm()
    return way


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "cohere", "opt", "mixtral"])
def test_the_gradients_are_equal_and_the_logits_never_whole(family):
    model = architectures.make_model("CausalLM", family, 4096)
    assert compare(model, outcome(model, False)) == "in chunks"


def main():
    warnings.simplefilter("ignore")
    architectures.transformers.logging.set_verbosity(50)
    outcomes = Counter()
    for family in architectures.TASKS["CausalLM"]:
        expected, way = None, "cannot be shrunk"
        with contextlib.suppress(Exception):
            model = architectures.make_model("CausalLM", family, 4096)
            expected = outcome(model, False)
        if expected is not None and expected[1].isfinite().all():
            try:
                way = compare(model, expected)
            except Exception as error:
                way = f"failed: {error!r:.300}"
            if way != "in chunks":
                print(family, way, flush=True)
        outcomes[way] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main()
