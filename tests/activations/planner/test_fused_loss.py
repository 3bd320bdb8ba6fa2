"""The example that the planner's error points to."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.activation_referee import peak_bytes
from examples import fused_loss
from examples.fused_loss import LanguageModel

needs_fused_loss = pytest.mark.skipif(
    not hasattr(F, "linear_cross_entropy"), reason="this torch has no F.linear_cross_entropy"
)


def test_an_impossible_budget_blames_the_logits():
    with pytest.warns(UserWarning, match=r"parts are: the logits.*linear_cross_entropy"):
        fused_loss.train(LanguageModel(fused=False, vocabulary=2048, width=16), "50%")


@pytest.mark.slow
@needs_fused_loss
def test_the_example_fits_a_budget_that_the_plain_loss_cannot(capsys):
    fused_loss.main()
    plain, fused = capsys.readouterr().out.split("With F.linear_cross_entropy:")
    assert "smallest reachable peak" in plain
    assert "recompute" in fused


@needs_fused_loss
@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_it_lowers_the_peak_and_stays_finite_on_extreme_logits(scale):
    model, tokens = (
        LanguageModel(fused=False, vocabulary=2048, width=16),
        torch.randint(2048, (8, 65)),
    )
    model.head.weight.data *= scale

    def step(fused):
        model.fused = fused
        model.zero_grad()
        peak = peak_bytes(lambda: model.training_step(tokens).backward())
        return peak, model.training_step(tokens), model.head.weight.grad

    (plain_peak, *expected), (peak, *actual) = step(fused=False), step(fused=True)
    assert peak < plain_peak / 3
    assert all(tensor.isfinite().all() for tensor in actual)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
