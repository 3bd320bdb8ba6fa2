"""What a save costs, what it holds, and what a load refuses."""

import collections
import copy
import io

import pytest
import torch
import torch.distributed as dist

from benchmarks.activation_referee import peak_bytes
from lightning_efficient import GradientCompression, compress_gradients
from lightning_efficient._shared import peers
from tests.compression.gradients.test_callback import Descent, assert_conserved, fit
from tests.compression.gradients.test_hook import TARGET
from tests.compression.probe import Experiment, Probe, mean


def cost_of_a_save():
    entries = 1_000_000
    experiment = Experiment(Probe([(entries // 4,)] * 4), threshold=TARGET, relative=True)
    experiment.run(range(3))
    state, before = experiment.state, experiment.state.sent_bytes
    peak = peak_bytes(state.state_dict)
    counted = state.sent_bytes - before
    state.state_dict()
    assert state.sent_bytes - before == counted
    experiment.run([3])
    assert state.last_step.sent_bytes == state.sent_bytes - before
    return counted / entries, peak / entries


def test_a_save_sends_five_bytes_a_parameter_which_are_counted(ranks):
    for sent, peak in ranks(2).run(cost_of_a_save):
        assert sent == 5
        assert 5 <= peak < 6.1


def damaged_states():
    experiment = Experiment(threshold=TARGET, relative=True)
    experiment.run(range(3))
    state = experiment.state
    whole = state.state_dict()
    first = {
        "version": 1,
        "relative": True,
        "control": whole["thresholds"]["relative"]["sender"],
        "owner_control": whole["thresholds"]["relative"]["owner"],
        "size": {name: torch.ones(each.shape) for name, each in whole["residual"].items()},
    } | {key: whole[key] for key in ("shapes", "steps", "residual")}
    for saved in (whole, first):
        for path in paths_in(saved):
            for damage in ("missing", torch.zeros(2, 2, 2), -1, torch.nan):
                damaged = parent = copy.deepcopy(saved)
                for key in path[:-1]:
                    parent = parent[key]
                if isinstance(damage, str):
                    if path == ("shapes", "frozen"):  # as if that layer were added since
                        continue
                    del parent[path[-1]]
                else:
                    parent[path[-1]] = damage
                with pytest.raises(ValueError, match=path[-1]):
                    state.load_state_dict(damaged)
    damaged = copy.deepcopy(whole)
    damaged["residual"]["weights.1"][0] = torch.inf
    with pytest.raises(ValueError, match=r"'weights\.1'\] should be finite"):
        state.load_state_dict(damaged)
    after = state.state_dict()
    torch.testing.assert_close(after["residual"], whole["residual"], rtol=0, atol=0)
    assert (after["steps"], after["thresholds"]) == (whole["steps"], whole["thresholds"])
    state.load_state_dict(first)


def paths_in(state, *prefix):
    for key, value in state.items():
        yield (*prefix, key)
        if isinstance(value, dict):
            yield from paths_in(value, *prefix, key)


def test_every_missing_misshapen_or_impossible_entry_is_refused_by_name(ranks):
    ranks(2).run(damaged_states)


class Schedule:
    initial_threshold = 1.0

    def __init__(self, growth=0.1):
        self.growth, self.densities = growth, []

    def next_threshold(self, threshold, density):
        self.densities.append(density)
        return 1 + self.growth * len(self.densities)


class Windowed(Schedule):
    def __init__(self):
        super().__init__()
        self.densities = collections.deque()


class WindowedAndSaved(Windowed):
    def state_dict(self):
        return {"densities": list(self.densities)}

    def load_state_dict(self, state):
        self.densities = collections.deque(state["densities"])


def resume_a_rule(make_rule):
    whole, resumed = (Experiment(threshold=make_rule()) for _ in range(2))
    whole.run(range(5))
    torch.save(whole.state.state_dict(), file := io.BytesIO())
    resumed.state.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (whole, resumed):
        each.run(range(5, 9))
        assert len(each.state.settings.threshold.densities) == 9
        assert each.state.last_step.threshold == pytest.approx(1.8)
    assert all(map(torch.equal, whole.residuals(), resumed.residuals()))
    whole.assert_conserved()


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("make_rule", [Schedule, WindowedAndSaved])
def test_a_stateful_rule_is_asked_once_a_step_and_resumes(ranks, world_size, make_rule):
    ranks(world_size).run(resume_a_rule, make_rule)


def rules_that_differ():
    first, second = Experiment(threshold=Schedule()), Experiment(threshold=Schedule(growth=1))
    first.run(range(2))
    second.state.load_state_dict(first.state.state_dict())
    second.run(range(2))
    assert second.state.last_step.threshold == 4
    unsaved = Experiment(threshold=Windowed())
    unsaved.run(range(1))
    with pytest.warns(UserWarning, match="Windowed.densities changes.*`state_dict`"):
        unsaved.state.state_dict()


def test_a_rules_settings_come_from_the_code_and_unsaved_state_is_named(ranks):
    ranks(2).run(rules_that_differ)


def save_on_the_first_rank_alone(path):
    model = Descent()
    trainer = fit(model, range(4), compression := GradientCompression())
    trainer.strategy.barrier = lambda *_: None  # stock Lightning waits here, after writing
    state = compression.state
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peers, "_ROLL_CALL_SECONDS", 0.1)
        if dist.get_rank() == 0:
            with pytest.warns(UserWarning, match="lacks their compression residuals"):
                trainer.save_checkpoint(path)
            saved = torch.load(path, weights_only=True)["callbacks"]["GradientCompression"]
            assert torch.equal(saved["residual"]["probe.tied"], state.residuals()["probe.tied"] / 3)
        dist.barrier()
        if dist.get_rank() == 1:  # too late: it must not start a collective alone
            assert not state.all_ranks_call()
    dist.barrier()
    assert_conserved(model, compression, mean(model.given(range(4))))  # as the warning advises


def test_a_save_on_one_rank_after_fit_writes_its_file_and_spoils_no_later_one(ranks, tmp_path):
    ranks(3).run(save_on_the_first_rank_alone, tmp_path / "alone.ckpt")


def saved_by_two_ranks():
    experiment = Experiment(threshold=TARGET)
    experiment.run(range(3))
    return experiment.state.state_dict(), mean(experiment.given[0]) - experiment.applied[0]


def test_a_single_process_hands_on_what_it_loaded(ranks):
    (saved, owed), model = ranks(2).run(saved_by_two_ranks)[0], Probe()
    with pytest.warns(UserWarning, match="nothing to do in a single process"):
        state = compress_gradients(model, torch.optim.SGD(model.parameters()))
    state.load_state_dict(saved)
    torch.testing.assert_close(state.state_dict()["residual"]["tied"], owed.float())
