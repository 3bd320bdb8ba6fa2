"""The seeded sequences of events, on sharded models that resume on other meshes.

``pytest tests/sharded/test_scenarios.py --seeds 200`` searches further.
"""

import importlib
import math
import random
from dataclasses import dataclass, field

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from tests.sharded.models import HYBRID, SHARDS, gradients_of, mesh_of, run, sharded_trainer, wholes
from tests.together.scenarios import (
    EPOCHS,
    OUT_OF_MEMORY,
    OVERFLOWS,
    Scenario,
    assert_true_result,
    draw_scenario,
)
from tests.together.test_scenarios import Leg, chosen_pieces, fit_leg
from tests.together.test_scenarios import pytestmark as pytestmark

DEFAULT_SEEDS = 10
MESHES = [SHARDS, HYBRID, HYBRID, (2, 1), (3,)]  # three shards are uneven, and some are empty


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds") or DEFAULT_SEEDS))


@dataclass(frozen=True)
class ShardedScenario(Scenario):
    meshes: list = field(default_factory=list)  # of each leg
    is_distributed: bool = True  # its checkpoints
    reduce_scatter: str = "micro_batch"
    reshards: bool = True  # after the forward pass

    most_ranks = 4

    def rows(self, drawn):
        """Two parts on every rank. Each is a forward pass, which the model's buffers count."""
        return (48 if drawn < 60 else 64) if self.micro_batch_size else drawn

    def is_defined(self, name):
        """A distributed checkpoint takes each buffer from a rank of its own choice."""
        return not (self.is_distributed and "running_" in name)


def draw_sharded(seed):
    """FSDP2 needs all ranks to use the same parameters, and none may start a batch over."""
    base, draw = draw_scenario(seed), random.Random(-seed)
    events = {}
    for batch in range(EPOCHS * base.batches_per_epoch):
        unused = base.events.get((batch, 0), set()) & {"unused parameter"}
        sources = draw.sample([0, 1, 2, draw.randrange(3)], 4)
        for rank, source in enumerate(sources):
            own = base.events.get((batch, source), set()) - OUT_OF_MEMORY - {"unused parameter"}
            events[batch, rank] = own | unused
    meshes = [draw.choice(MESHES) for _ in base.legs]
    legs = [(last, math.prod(mesh)) for (last, _), mesh in zip(base.legs, meshes, strict=True)]
    changes = {"events": events, "legs": legs, "micro_batch_size": base.micro_batch_size and 32}
    return ShardedScenario(
        **vars(base) | changes,
        meshes=meshes,
        is_distributed=draw.random() < 0.5,
        reduce_scatter=draw.choice(["micro_batch", "window"]),
        reshards=draw.random() < 0.7,
    )


class ShardedLeg(Leg):
    def configure_model(self):
        for each in (*self.network.blocks, self.network):
            fully_shard(
                each, mesh=mesh_of(self.shape), reshard_after_forward=self.scenario.reshards
            )

    def on_before_optimizer_step(self, optimizer):
        self.applied.append(gradients_of(self.network))


def run_leg(shape, scenario, last, folder, ckpt_path):
    base = importlib.import_module(scenario.namespace).LightningModule
    model = type("Model", (ShardedLeg, base), {"shape": shape})(scenario, last, folder)
    settings = chosen_pieces(scenario, reduce_scatter=scenario.reduce_scatter)
    settings["distributed_checkpoint"] = scenario.is_distributed
    counts = fit_leg(model, sharded_trainer, ckpt_path, **settings)
    state = wholes(model.state_dict())
    return model.applied, state, counts


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`memory_budget` allows")
def test_a_scenario(seed, ranks, tmp_path):
    scenario, applied, path = draw_sharded(seed), [], None
    for (last, _), shape in zip(scenario.legs, scenario.meshes, strict=True):
        (gradients, state, counts), *others = run(
            ranks, shape, run_leg, scenario, last, tmp_path, path
        )
        for _, other_state, other_counts in others:
            assert all(torch.equal(state[k], other_state[k]) for k in state if "running_" not in k)
            assert other_counts == counts
        applied, path = applied + gradients, tmp_path / f"{last}.ckpt"
    saved = torch.load(path / "meta.pt" if scenario.is_distributed else path, weights_only=True)
    compression = saved["callbacks"].get("GradientCompression", {})
    assert_true_result(scenario, applied, state, compression, counts)


def test_the_default_seeds_draw_every_kind_of_set_up():
    scenarios = [draw_sharded(seed) for seed in range(DEFAULT_SEEDS)]
    assert {mesh for each in scenarios for mesh in each.meshes} == set(MESHES)
    for name in "is_distributed", "reduce_scatter", "reshards", "lossless", "micro_batch_size":
        assert len({getattr(each, name) for each in scenarios}) == 2
    events = set().union(*(each for scenario in scenarios for each in scenario.events.values()))
    assert events == OVERFLOWS | {"zero weight", "unused parameter", "no loss"}
