"""Every piece from a ``LightningCLI`` YAML file, written as people and editors write it."""

import re

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from examples.cli import StandardLibrary
from examples.language_model import LanguageModel
from tests.commands import ROOT, on_new_ranks

EXAMPLE = (ROOT / "examples" / "config.yaml").read_text()


@pytest.mark.slow
def test_the_example_runs_and_so_does_the_config_that_it_saves(tmp_path):
    command = [2, "examples.cli", "fit", "--config"]
    small = "--trainer.max_steps=3", "--model.width=32", "--data.batch_size=1"  # fp16 on a CPU
    on_new_ranks(*command, ROOT / "examples" / "config.yaml", *small, cwd=tmp_path)
    on_new_ranks(*command, "lightning_logs/version_0/config.yaml", cwd=tmp_path)
    first, second = (torch.load(path) for path in tmp_path.glob("*/*/checkpoints/*.ckpt"))
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    assert first["callbacks"]["GradientCompression"]["steps"] == 3
    assert first["LossScalingPrecision"]["scale"] == 16384


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build_trainer(text, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", ["cli"])
        monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that `seed_everything`'s is undone
        (tmp_path / "config.yaml").write_bytes(text.encode())
        single = ["--trainer.devices=1", "--trainer.strategy=auto", "--trainer.logger=false"]
        arguments = ["--config=config.yaml", *single, *arguments]
        return LightningCLI(
            LanguageModel, StandardLibrary, args=arguments, run=False, save_config_callback=None
        )

    return build_trainer


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: re.sub(r": ([\d][\de-]*)$", r': "\1"', text, flags=re.MULTILINE),
    ],
)
def test_the_example_as_editors_save_it(build, edit):
    assert edit(EXAMPLE) != EXAMPLE
    edited, plain = build(edit(EXAMPLE)), build(EXAMPLE)
    assert edited.trainer.precision_plugin.loss_scale == 16384
    assert edited.config.trainer.callbacks == plain.config.trainer.callbacks


def with_piece(kind, name, settings):
    return (
        f"trainer:\n  {kind}:\n    - class_path: lightning_efficient.{name}\n"
        f"      init_args: {{{settings}}}\n"
    )


def fit_one_step(cli):
    cli.trainer.fit(cli.model, cli.datamodule)
    return cli.trainer


ONE_STEP = "--trainer.max_steps=1", "--trainer.limit_val_batches=0"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("typed", "budget"),
    [("6 GB", 6e9), ("6gib", 6 * 2**30), ("1e9", 1e9), ("'80000000'", 8e7), ("'80 %'", None)],
)
def test_budgets(build, typed, budget):
    text = with_piece("callbacks", "ActivationCheckpointing", f"memory_budget: {typed}")
    plan = fit_one_step(build(text, *ONE_STEP)).callbacks[0].plan
    assert plan.budget == pytest.approx(budget or 0.8 * plan.unwrapped_peak, abs=1)


@pytest.mark.parametrize(
    "typed",
    ["Block", "examples.language_model.Block", "network.blocks.*", "[Block, '*.blocks.0']"],
)
def test_selectors(build, typed):
    text = with_piece("callbacks", "ActivationCheckpointing", f"modules: {typed}")
    plan = fit_one_step(build(text, *ONE_STEP)).callbacks[0].plan
    assert plan.checkpointed_modules == [f"network.blocks.{index}" for index in range(4)]


def test_a_schedule(build):
    text = with_piece("callbacks", "GradientAccumulator", "accumulation_steps: {0: 3, '2': 4}")
    assert fit_one_step(build(text, *ONE_STEP)).fit_loop.batch_idx + 1 == 3


@pytest.mark.parametrize("typed", ["2", "auto"])
def test_a_micro_batch_size(build, typed):
    cli = build(with_piece("callbacks", "GradientAccumulator", f"micro_batch_size: {typed}"))
    assert str(cli.config.trainer.callbacks[0].init_args.micro_batch_size) == typed


@pytest.mark.parametrize(
    ("typed", "rule"),
    [
        ("1e-3", "FixedThreshold(0.001)"),
        ("'0.5'", "FixedThreshold(0.5)"),
        ("{class_path: FixedThreshold, init_args: {threshold: 1e-3}}", "FixedThreshold(0.001)"),
        ("{class_path: AdaptiveThreshold, init_args: {min_density: 1e-3}}", "min_density=0.001"),
        ("lightning_efficient.TargetDensityThreshold", "TargetDensityThreshold(0.018"),
    ],
)
def test_thresholds(build, typed, rule):
    cli = build(with_piece("callbacks", "GradientCompression", f"threshold: {typed}"))
    saved = yaml.safe_load(cli.parser.dump(cli.config))
    again = build(yaml.safe_dump({"trainer": {"callbacks": saved["trainer"]["callbacks"]}}))
    for each in (cli, again):
        assert rule in repr(each.trainer.callbacks[0])


@pytest.mark.parametrize(("typed", "steps"), [("true", 2), ("false", 0), ("5", 5)])
def test_update_compression(build, typed, steps):
    rule = "{class_path: TargetDensityThreshold, init_args: {density: 5e-2}}"
    settings = f"threshold: {rule}, sync_every: 16, outer_lr: 2, overlap: {typed}"
    cli = build(with_piece("callbacks", "UpdateCompression", settings))
    saved = yaml.safe_load(cli.parser.dump(cli.config))
    again = build(yaml.safe_dump({"trainer": {"callbacks": saved["trainer"]["callbacks"]}}))
    for each in (cli, again):
        text = repr(each.trainer.callbacks[0])
        assert "TargetDensityThreshold(0.05" in text
        assert f"sync_every=16, outer_lr=2.0, outer_momentum=0.0, overlap={steps}," in text


@pytest.mark.parametrize(
    ("kind", "name", "settings", "message"),
    [
        ("callbacks", "UpdateCompression", "sync_every: 0", "sync_every.*got 0"),
        ("callbacks", "ActivationCheckpointing", "memory_budget: half", "memory_budget.*half"),
        ("callbacks", "GradientAccumulator", "accumulation_steps: 0", "accumulation_steps.*got 0"),
        ("plugins", "LossScalingPrecision", "backoff_factor: 2", r"backoff_factor.*\(0, 1\)"),
    ],
)
def test_a_bad_value_names_its_cause(build, kind, name, settings, message):
    with pytest.raises(ValueError, match=message):
        build(with_piece(kind, name, settings))
