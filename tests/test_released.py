"""What release 0.1 offered still works. That release wrote the fixtures: never regenerate them."""

import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer

import lightning_efficient as le
from tests.commands import on_new_ranks
from tests.stack import PIECES, Stack, pieces
from tests.trainers import loader, make_trainer

FIXTURES = Path(__file__).parent / "fixtures"
API = json.loads((FIXTURES / "api_0.1.json").read_text())
CHANGED_DEFAULTS = {"weight": "'auto'", "encoding": "None"}  # see "Upgrading" in the changelog


@pytest.mark.parametrize("name", API)
def test_a_name_keeps_its_members(name):
    current = getattr(le, name)
    assert name in le.__all__
    assert name in dir(le)
    assert [member for member in API[name]["members"] if not hasattr(current, member)] == []


@pytest.mark.parametrize("name", [name for name in API if API[name]["arguments"]])
def test_arguments_keep_their_names_places_and_defaults(name):
    current = dict(inspect.signature(getattr(le, name)).parameters)
    places = list(current)
    for place, (argument, kind, default) in enumerate(API[name]["arguments"]):
        now = current.pop(argument)
        assert default is None or repr(now.default) == CHANGED_DEFAULTS.get(argument, default)
        if kind != "KEYWORD_ONLY":
            assert (now.kind.name, places[place]) == (kind, argument)
    assert [added.name for added in current.values() if added.default is added.empty] == []


def read_documented_attributes():
    trainer = make_trainer(**pieces(PIECES))
    trainer.fit(Stack(), loader([0] * 6))
    plugin, (accumulator, activations, compression) = trainer.precision_plugin, trainer.callbacks
    counts = "loss_scale total_steps skipped_steps consecutive_skips last_loss"
    plan = "budget predicted_peak measured_peak unwrapped_peak recomputed_flops"
    step = "threshold density sent_bytes dense_bytes ratio"
    state = compression.state
    for owner, names in [
        (plugin, f"{counts} last_step_skipped gradient_scale"),
        (plugin.statistics(), f"{counts} skip_rate"),
        (activations.plan, plan),
        (state, "steps dense_bytes sent_bytes"),
        (state.last_step, step),
    ]:
        assert all(isinstance(value, int | float) for value in attrgetter(*names.split())(owner))
    assert (plugin.total_steps, state.steps, state.non_finite_parameters) == (2, 2, [])
    assert accumulator.estimated_stepping_batches(trainer) == 2
    assert activations.plan.checkpointed_modules[0] in str(activations.plan)
    assert state.residual_norm() > 0
    assert "x fewer" in state.summary()


def test_documented_attributes(ranks):
    ranks(2).run(read_documented_attributes)


def test_a_config_that_the_release_saved_runs(tmp_path):
    config = yaml.safe_load((FIXTURES / "config_0.1.yaml").read_text())
    # It also lists the arguments of Lightning 2.6's Trainer, some of which an older one refuses.
    for name in config["trainer"].keys() - inspect.signature(Trainer).parameters.keys():
        del config["trainer"][name]
    if "weights_only" not in inspect.signature(Trainer.fit).parameters:
        del config["weights_only"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    on_new_ranks(1, "examples.cli", "fit", "--config", "config.yaml", cwd=tmp_path)
    (checkpoint,) = map(torch.load, tmp_path.glob("*/*/checkpoints/*.ckpt"))
    assert checkpoint["LossScalingPrecision"]["scale"] == 16384
    assert checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"] == 2
