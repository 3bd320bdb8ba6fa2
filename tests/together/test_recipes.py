"""The recipes for accelerate and transformers' Trainer, on two ranks."""

import re
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import default_collate

from tests.commands import on_new_ranks
from tests.precision.models import assert_near, gradients, weights
from tests.ranks import Ranks

WRITTEN = Path("/proc/self/io")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not WRITTEN.exists(), reason="needs Linux"),
    pytest.mark.filterwarnings("ignore:OMP_NUM_THREADS"),
]
STEPS, BIG_BATCH = 24, 16


@pytest.fixture(scope="module")
def own_ranks():
    """accelerate keeps its state for as long as a process lives."""
    with closing(Ranks(2, backend=None)) as ranks:
        yield ranks


def bytes_written():
    """By this process, as the kernel counts them. Nearly all go to gloo's sockets."""
    return int(re.search(r"wchar: (\d+)", WRITTEN.read_text())[1])


def quiet_trainer(model, data, folder, **arguments):
    from examples.with_transformers import make_trainer

    arguments = {"disable_tqdm": True, "save_strategy": "no", "max_grad_norm": 0} | arguments
    arguments["train_sampling_strategy"] = "sequential"
    return make_trainer(model, data, output_dir=folder, **arguments)


def run(recipe, data, lr, level, folder):
    """The trained model, each step's gradient, and the bytes of a step after the first."""
    from examples import with_accelerate, with_transformers

    model, seen, written = with_accelerate.small_llama(), [], []

    def note(optimizer, *_):
        if optimizer.param_groups[0]["params"][0] is next(model.parameters()):
            seen.append(gradients(model))
            written.append(bytes_written())

    with register_optimizer_step_pre_hook(note):
        if recipe == "accelerate":
            with_accelerate.train(model, data, lr, level=level)
        else:
            trainer = quiet_trainer(model, data, folder, learning_rate=lr)
            if level != "dense":  # and else its own DDP is the reference
                trainer.add_callback(with_transformers.Compress(trainer, level=level))
            trainer.train()
    return model, seen, (written[-1] - written[0]) / (len(seen) - 1)


def follow(recipe, folder):
    from examples.with_accelerate import padded_lines, small_llama

    lines, true = padded_lines(BIG_BATCH * (STEPS + 4)), small_llama()
    data, held_out = lines[: BIG_BATCH * STEPS], default_collate(lines[BIG_BATCH * STEPS :])
    losses = [true(**default_collate(data[:BIG_BATCH])).loss, true(**held_out).loss.item()]
    losses[0].backward()
    size = weights(true).nbytes

    # The weights stand still, so each step's gradient is known, and rounding errors must cancel.
    few = data[:BIG_BATCH]
    for level, tolerance, saving in ("dense", 1e-5, 1), ("quantized", 0.03, 7):
        _, seen, sent = run(recipe, few * 8, 0.0, level, folder)
        assert len(seen) == 8
        assert_near(sum(seen) / 8, gradients(true), tolerance)
        assert saving * 0.95 < size / sent < saving * 1.15, size / sent

    dense, (model, _, sent) = (
        run(recipe, data, 3e-3, "dense", folder)[0],
        run(recipe, data, 3e-3, None, folder),
    )
    gains = [losses[1] - each(**held_out).loss.item() for each in (model, dense)]
    assert gains[0] > 0.75 * gains[1] > 1  # the default level lags in so short a run
    assert size / sent > 50
    return weights(model)


@pytest.mark.parametrize("recipe", ["accelerate", "transformers"])
def test_the_gradient_is_right_and_the_saving_real(own_ranks, recipe, tmp_path):
    assert torch.equal(*own_ranks.run(follow, recipe, tmp_path, timeout=240))


def resume(folder):
    from examples.with_accelerate import padded_lines, small_llama
    from examples.with_transformers import Compress

    def trained(checkpoint):
        arguments = {"save_strategy": "steps", "save_steps": 3, "max_grad_norm": 1.0}
        trainer = quiet_trainer(model := small_llama(), padded_lines(96), folder, **arguments)
        trainer.add_callback(Compress(trainer))
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return weights(model)

    torch.testing.assert_close(trained(None), trained(str(folder / "checkpoint-3")), rtol=0, atol=0)


def test_transformers_trainer_resumes_with_the_residual(own_ranks, tmp_path):
    own_ranks.run(resume, tmp_path)


def resume_under_accelerate(folder):
    from examples.with_accelerate import padded_lines, small_llama, train

    data, whole, rest = padded_lines(96), small_llama(), small_llama()
    train(whole, data, save_to=folder, save_every=3)
    train(rest, data[48:], resume_from=folder / "step-3")
    torch.testing.assert_close(weights(rest), weights(whole), rtol=0, atol=0)


def test_accelerate_resumes_with_the_residual(own_ranks, tmp_path):
    own_ranks.run(resume_under_accelerate, tmp_path)


@pytest.mark.parametrize("example", ["with_accelerate", "with_transformers"])
def test_it_runs_as_a_command(example, tmp_path):
    output = on_new_ranks(2, f"examples.{example}", "--lines", 96, cwd=tmp_path)
    assert float(re.search(r"Loss (\S+);.*x fewer", output)[1]) < 5.5  # untrained, it is 5.55
