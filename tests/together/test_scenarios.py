"""Seeded sequences of events, over subsets of the pieces, against the true result.

``pytest tests/together/test_scenarios.py --seeds 500`` searches further.
"""

import importlib
import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lightning_efficient as le
from tests.signals import interruptible
from tests.together.scenarios import (
    COUNTS,
    EPOCHS,
    LOSSLESS,
    OUT_OF_MEMORY,
    OVERFLOWS,
    PLACES,
    RARE_SEEDS,
    SIGNALS,
    SUBSETS,
    Block,
    Network,
    assert_true_result,
    draw_scenario,
    draw_with_updates,
    make_optimizer,
    runs_out_of_memory,
)
from tests.trainers import NAMESPACES, loader, make_trainer

DEFAULT_SEEDS = 30

pytestmark = pytest.mark.filterwarnings("ignore:`training_step` returned `None`")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        count = metafunc.config.getoption("seeds") or DEFAULT_SEEDS
        seeds = sorted({*range(count), *RARE_SEEDS})
        with_updates = [(draw_with_updates, seed) for seed in range(0, count, 3)]
        metafunc.parametrize(("draw", "seed"), [(draw_scenario, x) for x in seeds] + with_updates)


def use_memory(batch, module, inputs, output):
    """Fail halfway through either pass."""

    def fail(*_):
        raise torch.OutOfMemoryError

    if runs_out_of_memory(batch):
        fail() if batch["fails"] == "no memory in forward" else output.register_hook(fail)


class Leg:
    """Acts out a scenario up to its batch ``last``, and keeps the gradient of each step."""

    def __init__(self, scenario, last, folder):
        super().__init__()
        self.network, self.has_signalled = Network(scenario.is_exact), False
        self.scenario, self.last, self.folder, self.applied = scenario, last, folder, []

    def number(self, batch_idx):
        return self.current_epoch * self.scenario.batches_per_epoch + batch_idx

    def on_before_batch_transfer(self, batch, dataloader_idx):
        number = self.number(self.trainer.fit_loop.batch_idx + 1) if self.trainer.training else -1
        return self.scenario.micro_batch(number, self.global_rank)

    def training_step(self, batch, batch_idx):
        with torch.autocast("cpu", enabled=False):  # half precision would hide small faults
            hook = self.network.blocks[1].register_forward_hook(partial(use_memory, batch))
            with hook:
                loss = F.cross_entropy(self.network(batch), batch["labels"])
        self.signal_in("forward", batch_idx)
        if loss.requires_grad:
            loss.register_hook(lambda _: self.signal_in("backward", batch_idx))
        return loss if batch["has_loss"] else None

    validation_step = training_step

    def signal_in(self, place, batch_idx):
        """A batch without a backward pass has its signal at the end."""
        name, planned = self.scenario.signals.get(self.number(batch_idx), (None, None))
        if name and place in (planned, "end") and self.trainer.training and not self.has_signalled:
            self.has_signalled = True
            signal.raise_signal(signal.Signals[name])

    def on_before_optimizer_step(self, optimizer):
        self.applied.append(self.network.gradients())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        number = self.number(batch_idx)
        self.signal_in("end", batch_idx)
        if number in {self.last, *self.scenario.saves} - self.scenario.signals.keys():
            self.trainer.save_checkpoint(self.folder / f"{number}.ckpt")
        self.trainer.should_stop = number == self.last and not self.has_signalled

    def configure_optimizers(self):
        optimizer, scheduler = make_optimizer(self.parameters(), self.scenario)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def chosen_pieces(scenario, **accumulation):
    weight = "tokens" if scenario.weighted else None
    callbacks = {
        "accumulation": le.GradientAccumulator(
            normalize=scenario.normalize,
            weight=weight,
            micro_batch_size=scenario.micro_batch_size,
            exact=scenario.is_exact,
            **accumulation,
        ),
        "activations": le.ActivationCheckpointing(Block, **scenario.activations),
        "compression": le.GradientCompression(**LOSSLESS if scenario.lossless else {}),
        "updates": le.UpdateCompression(
            **LOSSLESS, sync_every=1, outer_lr=1, overlap=False, momentum="keep"
        ),
    }
    plugin = le.LossScalingPrecision(**scenario.scaling())
    return {
        "callbacks": [piece for name, piece in callbacks.items() if name in scenario.pieces],
        "plugins": plugin if "precision" in scenario.pieces else None,
    }


def fit_leg(model, make_trainer, ckpt_path, **settings):
    """Returns the precision plugin's counts."""
    scenario, last = model.scenario, model.last
    trainer = make_trainer(
        namespace=scenario.namespace,
        max_epochs=EPOCHS,
        accumulate_grad_batches=scenario.window,
        gradient_clip_val=scenario.clip,
        val_check_interval=scenario.validate_every,
        **settings,
    )
    name, _ = scenario.signals.get(last, (None, None))
    with interruptible(trainer, name, model.folder / f"{last}.ckpt"):
        trainer.fit(
            model, loader([0] * scenario.batches_per_epoch), loader([0]), ckpt_path=ckpt_path
        )
    return [getattr(trainer.precision_plugin, name, None) for name in COUNTS]


def run_leg(scenario, last, folder, ckpt_path):
    base = importlib.import_module(scenario.namespace).LightningModule
    model = type("Model", (Leg, base), {})(scenario, last, folder)
    ddp = {
        "find_unused_parameters": True,
        "gradient_as_bucket_view": scenario.bucket_views,
        "bucket_cap_mb": 0.0005,
    }
    counts = fit_leg(model, make_trainer, ckpt_path, ddp=ddp, **chosen_pieces(scenario))
    return model.applied, dict(model.network.named_parameters()), counts


def run_scenario(scenario, ranks, folder):
    applied, path = [], None
    for last, world_size in scenario.legs:
        leg = scenario, last, folder, path
        results = ranks(world_size).run(run_leg, *leg) if world_size > 1 else [run_leg(*leg)]
        gradients, weights, counts = results[0]
        for _, other_weights, other_counts in results[1:]:
            torch.testing.assert_close(other_weights, weights, rtol=0, atol=0)
            assert other_counts == counts
        applied, path = applied + gradients, folder / f"{last}.ckpt"
    return applied, torch.load(path, weights_only=True), counts


# Parts of 20 rows can be too small for recomputation to save anything.
@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:`memory_budget` allows")
def test_a_scenario(draw, seed, ranks, tmp_path):
    scenario = draw(seed)
    applied, checkpoint, counts = run_scenario(scenario, ranks, tmp_path)
    compression = checkpoint["callbacks"].get("GradientCompression", {})
    assert_true_result(scenario, applied, checkpoint["state_dict"], compression, counts)


def test_the_default_seeds_draw_every_kind_of_event():
    scenarios = [draw_scenario(seed) for seed in range(DEFAULT_SEEDS)]
    assert {scenario.pieces for scenario in scenarios} == set(SUBSETS)
    assert {scenario.namespace for scenario in scenarios} == set(NAMESPACES)
    events = set().union(*(each for scenario in scenarios for each in scenario.events.values()))
    assert events == OVERFLOWS | OUT_OF_MEMORY | {"zero weight", "unused parameter", "no loss"}
    assert {scenario.micro_batch_size for scenario in scenarios} == {None, 20, 64, "auto"}
    endings = {ending for scenario in scenarios for ending in scenario.signals.values()}
    assert endings == {(name, place) for name in SIGNALS for place in PLACES}
    inside_windows = {
        (scenario.ranks_at(last), scenario.ranks_at(last + 1))
        for scenario in scenarios
        for last, _ in scenario.legs
        if last not in [window[-1] for window in scenario.windows()]
    }
    assert {(before > after) - (before < after) for before, after in inside_windows} == {-1, 0, 1}
