"""The pieces with each other, in every subset and under both namespaces."""

import importlib
import itertools
import time
import warnings
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from lightning_efficient import GradientCompression
from tests.stack import PIECES, SaveAfterBatch, Stack, pieces, stack_of
from tests.trainers import NAMESPACES, loader, make_trainer

SUBSETS = [names for size in range(5) for names in itertools.combinations(PIECES, size)]
FORMAT_1, FORMAT_2 = (Path(__file__).parents[1] / "fixtures" / f"format_{n}.ckpt" for n in (1, 2))
TAGS = {
    "precision": ["loss_scale", "skipped_steps", "consecutive_skips", "skip_rate"],
    "accumulation": ["micro_batches", "weight", "loss", "grad_norm"],
    "activations": ["checkpointed_modules", "predicted_peak_mib", "measured_peak_mib"],
    "compression": ["threshold", "density", "ratio", "sent_mib", "residual_norm"],
}


def train(
    names, *callbacks, reverse=False, ckpt_path=None, namespace=NAMESPACES[0], depth=6, **settings
):
    """Fourteen batches, so that the last window is short. One rank overflows if that is guarded."""
    model = stack_of(namespace)(overflow_at=(4, 1) if "precision" in names else None, depth=depth)
    settings |= pieces(names, *callbacks, reverse=reverse)
    trainer = make_trainer(ddp={"bucket_cap_mb": 0.001}, namespace=namespace, **settings)
    trainer.fit(model, loader([0] * 14), ckpt_path=ckpt_path)
    return model.flat(), trainer


def train_shallow(*args, **kwargs):
    """The weights of a model of half the fixtures' depth, for the tests that train many times."""
    return train(*args, depth=3, **kwargs)[0]


def save_and_resume(names, path):
    """The checkpoint falls inside a window. Returns the weights of several runs."""
    whole = train_shallow(names, SaveAfterBatch(path, 7))
    reordered = train_shallow(names, SaveAfterBatch(path, 7), reverse=True)
    resumed = train_shallow(names, ckpt_path=path)
    others = [name for name in names if name != "activations"]
    unwrapped = train_shallow(others, SaveAfterBatch(path, 7)) if "activations" in names else whole
    return whole, reordered, resumed, unwrapped


@pytest.mark.sweep
@pytest.mark.parametrize("names", SUBSETS, ids="+".join)
def test_every_subset_in_either_order_through_save_and_resume(ranks, tmp_path, names):
    first, second = ranks(2).run(save_and_resume, names, tmp_path / "middle.ckpt")
    assert all(torch.equal(weights, first[0]) for weights in (*first, *second))
    assert first[0].isfinite().all()
    assert (first[0] - Stack(depth=3).flat()).abs().max() > 0.01


def cross_namespaces(names, folder):
    """Each namespace resumes the other's checkpoint. Clipping is where their plugins differ."""
    weights = []
    for saves, resumes in itertools.permutations(NAMESPACES):
        path, clip = folder / f"{saves}.ckpt", {"gradient_clip_val": 0.01}
        weights.append(train_shallow(names, SaveAfterBatch(path, 7), namespace=saves, **clip))
        weights.append(train_shallow(names, ckpt_path=path, namespace=resumes, **clip))
    return weights


@pytest.mark.sweep
@pytest.mark.parametrize("names", [*zip(PIECES), PIECES], ids="+".join)
def test_both_namespaces_train_alike_and_share_checkpoints(ranks, tmp_path, names):
    first, second = ranks(2).run(cross_namespaces, names, tmp_path)
    assert all(torch.equal(weights, first[0]) for weights in (*first, *second))


class StopAfterBatch(SaveAfterBatch):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        trainer.should_stop = batch_idx == self.batch_idx


def save_on_rank_0_alone(names, path, last_batch):
    """Lightning writes the file first, and only then waits for the other ranks."""
    weights, trainer = train(names, StopAfterBatch(path, last_batch))
    with warnings.catch_warnings(record=True, action="always") as caught:
        if trainer.is_global_zero:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("lightning_efficient._shared.peers._ROLL_CALL_SECONDS", 0.1)
                trainer.save_checkpoint(path)
        else:
            deadline = time.monotonic() + 30
            while not path.exists():
                assert time.monotonic() < deadline, "rank 0 waits for the others"
                time.sleep(0.01)
            trainer.strategy.barrier()
    return weights, [str(warning.message) for warning in caught]


def save_on_all_ranks(path, last_batch):
    train(PIECES, SaveAfterBatch(path, last_batch))


@pytest.mark.slow
@pytest.mark.parametrize("last_batch", [8, 7], ids=["between windows", "inside a window"])
def test_saving_on_rank_0_alone_after_fit_works_as_in_stock_lightning(ranks, tmp_path, last_batch):
    stock, alone, together = (tmp_path / f"{name}.ckpt" for name in ("stock", "alone", "together"))
    assert ranks(2).run(save_on_rank_0_alone, (), stock, last_batch)[0][1] == []
    weights, said = ranks(2).run(save_on_rank_0_alone, PIECES, alone, last_batch)[0]
    assert torch.equal(Stack.load_from_checkpoint(alone).flat(), weights)
    assert torch.load(alone).keys() >= torch.load(stock).keys()

    ranks(2).run(save_on_all_ranks, together, last_batch)
    states = [torch.load(path)["callbacks"] for path in (alone, together)]
    assert_same_state(*(state["GradientAccumulator"] for state in states))
    resumed = [ranks(2).run(resume, path)[0] for path in (alone, together)]
    assert resumed[0].isfinite().all()
    # Only the other ranks' residuals may be out of reach, and never silently.
    assert all("lacks their compression residuals" in message for message in said)
    assert said or torch.equal(*resumed)


def resume(path):
    return train(PIECES, ckpt_path=path)[0]


def log_to_tensorboard(folder, namespace):
    logger = importlib.import_module(namespace).loggers.TensorBoardLogger(folder, "", "")
    weights, trainer = train(PIECES, logger=logger, log_every_n_steps=1, namespace=namespace)
    compression = trainer.callbacks[2].state
    buckets = len({each.untyped_storage().data_ptr() for each in compression.residuals().values()})
    return weights, trainer.precision_plugin.statistics(), buckets


@pytest.mark.slow
@pytest.mark.parametrize("namespace", NAMESPACES)
def test_all_four_reach_the_event_file(ranks, tmp_path, namespace):
    first, second = ranks(2).run(log_to_tensorboard, tmp_path, namespace)
    assert torch.equal(first[0], second[0])
    assert first[1] == second[1]
    assert (first[1].total_steps, first[1].skipped_steps) == (5, 1)
    assert first[2] >= 3

    events = EventAccumulator(str(tmp_path)).Reload()
    for tag in (f"{piece}/{name}" for piece, names in TAGS.items() for name in names):
        skips_the_overflow = tag in ("accumulation/loss", "accumulation/grad_norm")
        scalars = events.Scalars(tag)
        assert [s.step for s in scalars] == ([0, 2, 3, 4] if skips_the_overflow else [*range(5)])
        assert torch.tensor([scalar.value for scalar in scalars]).isfinite().all()
    texts = {"activations/plan", "precision/summary", "compression/summary"}
    assert {f"{tag}/text_summary" for tag in texts} <= set(events.Tags()["tensors"])
    (layout,) = events.Tensors("custom_scalars__config__")
    sections = Layout.FromString(layout.tensor_proto.string_val[0]).category
    assert {section.title.lower() for section in sections} == set(TAGS)
    charted = {tag for each in sections for chart in each.chart for tag in chart.multiline.tag}
    assert charted <= set(events.Tags()["scalars"])


def load_and_resume(path):
    _, trainer = train(PIECES, ckpt_path=path, max_steps=2)  # loads, and takes no step
    loaded = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
    loaded["LossScalingPrecision"] = trainer.precision_plugin.state_dict()
    weights, trainer = train(PIECES, ckpt_path=path)
    return loaded, weights, trainer.precision_plugin.statistics()


def loaded_and_saved_states(ranks, path):
    """Checks that the file has an open window and a residual, and that the run goes on."""
    loaded, weights, statistics = ranks(2).run(load_and_resume, path)[0]
    assert (statistics.total_steps, statistics.skipped_steps) == (5, 1)
    assert weights.isfinite().all()
    saved = torch.load(path, weights_only=True)
    states = saved["callbacks"] | {"LossScalingPrecision": saved["LossScalingPrecision"]}
    assert states["GradientAccumulator"]["window"]["micro_batches"] == 2
    assert states["GradientCompression"]["residual"]["norm.weight"].any()
    return loaded, states


def test_a_checkpoint_of_format_1_opens_whole(ranks):
    """Never regenerate the fixture. A new format adds a file, and a migration for this one."""
    loaded, states = loaded_and_saved_states(ranks, FORMAT_1)
    compression = states["GradientCompression"]
    assert compression.pop("relative")
    controls = {"sender": compression.pop("control"), "owner": compression.pop("owner_control")}
    compression |= {"thresholds": {"relative": controls}, "second_moment": compression.pop("size")}
    for key, state in states.items():
        assert state.pop("version") == 1
        assert_same_state(loaded[key], state)


def test_a_checkpoint_of_format_2_opens_whole(ranks):
    loaded, states = loaded_and_saved_states(ranks, FORMAT_2)
    assert states["LossScalingPrecision"]["overflows_since_growth"] == 1
    assert [state.pop("version") for state in states.values()] == [1, 2, 2]
    assert_same_state(loaded, states)


def resume_with_auto():
    callback = GradientCompression(level="auto")
    trainer = make_trainer(callbacks=[callback], max_steps=10)
    trainer.fit(Stack(), loader([0] * 10), ckpt_path=FORMAT_2.with_name("levels_3.ckpt"))
    return callback.state.level, callback.state_dict()


def test_a_checkpoint_of_compressions_format_3_opens_whole_and_keeps_its_level(ranks):
    level, loaded = ranks(2).run(resume_with_auto)[0]
    saved = torch.load(FORMAT_2.with_name("levels_3.ckpt"), weights_only=True)["callbacks"]
    assert (level, saved["GradientCompression"]["version"]) == ("quantized", 3)
    assert saved["GradientCompression"]["residual"]["norm.weight"].any()
    assert_same_state(loaded, saved["GradientCompression"])


def assert_same_state(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same_state(actual[key], value)
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, equal_nan=True)
    else:
        assert actual == expected
