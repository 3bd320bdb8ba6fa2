"""A budget holds through validation, testing and batches that the step enlarges."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from tests.activations.logits.test_budget import MIB, Predicting, lasting, shifted, tokens, train
from tests.activations.models import WIDTH, Block, Stack, Task, fit
from tests.trainers import loader, make_trainer


class Evaluating:
    calls = []  # on the class, where nothing could rewind it

    def validation_step(self, batch, batch_idx):
        self.calls.append(len(batch))
        self.log_dict(self.figures(batch))

    test_step = validation_step


class Language(Evaluating, Predicting):
    def figures(self, batch):
        logits = self.net(batch)
        return {"loss": self.of_logits(logits, batch), "best": logits.argmax(-1).float().mean()}


class Wide(Evaluating, Task):
    def __init__(self, *middle):
        torch.manual_seed(0)
        layers = lambda: (nn.Linear(4 * WIDTH, 256), nn.GELU(), nn.Linear(256, 4 * WIDTH))  # noqa: E731
        super().__init__(nn.Sequential(Stack(lambda: Block(*layers())), *middle))

    def figures(self, batch):
        output = self.net(batch)
        return {"median": output.median(), "spread": output.std(0).mean()}


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def evaluated(task, batches, held_out, *callbacks):
    """The logged values of validation and of a test, the step's calls, and the peak."""
    trainer = make_trainer(callbacks=list(callbacks), num_sanity_val_steps=1)
    found, Evaluating.calls = [], []

    def run():
        trainer.fit(task, loader(batches), loader(held_out))
        found.append({name: trainer.callback_metrics[name] for name in task.figures_logged})
        found.extend(trainer.test(task, loader(held_out), verbose=False))

    task.figures_logged = list(task.figures(held_out[0][:2]))
    peak = peak_bytes(run) - lasting(task) * trainer.world_size  # DDP adds its buckets
    return (found, Evaluating.calls), peak


def rows(*shapes):
    return [torch.randn(*shape, WIDTH) for shape in shapes]


RUNS = {
    "logits": lambda: (Language(), tokens((1, 400)), tokens((1, 1024), (3, 500)), "16MiB"),
    "large batch": lambda: (Wide(), rows((8, 64)), rows((64, 32), (64, 96), (5, 96)), "3MiB"),
    "share": lambda: (Wide(), rows((16, 64)), rows((48, 64)), "60%"),
    "mixing": lambda: (Wide(Centring(WIDTH, 1)), rows((8, 64)), rows((64, 64)), "3MiB"),
}


def evaluate_within_the_budget(name, size):
    warnings.filterwarnings("ignore", ".*(sync_dist=True|DistributedSampler)")
    task, batches, held_out, budget = RUNS[name]()
    expected, plain_peak = evaluated(copy.deepcopy(task), batches, held_out)
    pieces = (
        le.ActivationCheckpointing(memory_budget=budget),
        le.GradientAccumulator(micro_batch_size=size),
    )
    actual, peak = evaluated(task, batches, held_out, *pieces)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert peak <= 1.03 * pieces[0].plan.budget < plain_peak / 1.5
    assert not any("forward" in vars(module) for module in task.net.modules())


@pytest.mark.sweep
@pytest.mark.parametrize("size", [None, "auto"])
@pytest.mark.parametrize("name", RUNS)
def test_validation_and_testing_fit_with_the_same_logged_values(name, size):
    evaluate_within_the_budget(name, size)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logits", "large batch"])
def test_and_under_ddp(ranks, name):
    ranks(2).run(evaluate_within_the_budget, name, "auto")


def test_a_trainer_that_only_tests_keeps_to_the_device():
    task, held_out = Wide(), rows((64, 128))
    trainer = make_trainer(callbacks=[le.ActivationCheckpointing(device_memory="4MiB")])
    assert peak_bytes(lambda: trainer.test(task, loader(held_out), verbose=False)) < 4 * MIB
    torch.testing.assert_close(trainer.callback_metrics, task.figures(held_out[0]))


class Convolving(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 16, 1), nn.GELU(), nn.Conv2d(16, 4, 1), nn.Tanh())


class MultiScale(Task):
    scales = 1, 1.5, 0.5, 2, 1, 2, 1.5

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(*(Convolving() for _ in range(8))))

    def loss(self, batch):
        return self.net(F.interpolate(batch, scale_factor=self.scales[self.global_step])).mean()


@pytest.mark.parametrize(("size", "budget"), [(None, 16), ("auto", 16), ("auto", 4)])
@pytest.mark.sweep
def test_a_step_that_enlarges_its_batch_stays_within_the_budget(size, budget):
    batches = [torch.randn(8, 4, 32, 32)] * len(MultiScale.scales)
    pieces = lambda: [le.GradientAccumulator(micro_batch_size=size)]  # noqa: E731
    _, peak = train(MultiScale(), batches, budget * MIB, pieces, list)
    assert 0.6 * budget * MIB < peak <= 1.03 * budget * MIB


class Recurrent(Task):
    def __init__(self):
        super().__init__(nn.GRU(WIDTH, 32, batch_first=True))

    def loss(self, batch):
        return self.net(batch)[0].square().mean()


@pytest.mark.slow
def test_a_model_without_repeated_blocks_trains_if_it_fits_whole_or_in_parts():
    plan, whole = train(Recurrent(), batches := rows((64, 20), (64, 20)), "auto", tolerance=0)
    assert plan.choices == {}
    pieces = lambda: [le.GradientAccumulator(micro_batch_size="auto")]  # noqa: E731
    assert train(Recurrent(), batches, whole // 3, pieces, list)[1] <= 1.03 * whole / 3


def layers(*between):
    return Task(nn.Sequential(*(x for _ in range(4) for x in (Block(), *between))))


ADVICE = {
    "micro_batch_size='auto'": lambda: (Recurrent(), rows((64, 20)), None),
    "smaller samples": lambda: (Recurrent(), rows((1, 200)), None),
    "smaller batch": lambda: (layers(nn.BatchNorm1d(20)), rows((64, 20)), [Block]),
    "fewer parameters": lambda: (Task(Stack(lambda: Block(width=256))), [torch.ones(9, 256)], None),
    "smaller blocks": lambda: (layers(), rows((1, 1000)), ["net"]),
    "name the layers": lambda: (layers(), rows((1, 1000)), ["net.0"]),
}


@pytest.mark.parametrize("remedy", ADVICE)
@pytest.mark.sweep
def test_the_error_advises_only_what_would_help(remedy):
    task, batches, modules = ADVICE[remedy]()
    with pytest.raises(ValueError, match="smallest reachable peak") as error:
        fit(task, batches, le.ActivationCheckpointing(modules, memory_budget="100kB"))
    also = {"smaller samples"} if len(batches[0]) == 1 else set()
    assert {each for each in ADVICE if each in str(error.value)} == {remedy} | also


def test_a_sequence_that_the_step_lengthens_gets_its_logits_in_chunks():
    class Lengthening(Predicting):
        def loss(self, batch):
            return super().loss(batch[:, : [64, 64, 64, 64, 1024, 64, 512][self.global_step]])

    task = Lengthening()
    assert train(task, tokens(*[(1, 1024)] * 7), "16MiB")[1] <= 16 * MIB
    assert not any(each._forward_hooks for each in task.modules())


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, ids, mask, labels):
        return F.cross_entropy(self.net(ids * mask).flatten(0, 1), labels.flatten())


def test_a_model_that_computes_its_own_loss_is_never_tried_on_the_whole_batch():
    class Labelled(Language):
        def figures(self, batch):
            return {"loss": self.net(batch, torch.ones_like(batch), batch.roll(1))}

    task, held_out = Labelled(), tokens((32, 96))
    task.net = WithLoss(task.net)
    trainer = make_trainer(callbacks=[le.ActivationCheckpointing(memory_budget="6MiB")])
    assert peak_bytes(lambda: trainer.validate(task, loader(held_out), verbose=False)) < 6 * MIB
    torch.testing.assert_close(trainer.callback_metrics, task.figures(held_out[0]))


def test_logits_that_validation_keeps_share_one_copy_of_the_head_and_outlive_training():
    class Keeping(Predicting):
        def validation_step(self, batch):
            kept.append(self.net(batch)[:, -1])
            shifted(self.net(batch), batch)

    def run(*callbacks):
        trainer = make_trainer(callbacks=list(callbacks), num_sanity_val_steps=-1)
        task, held_out = Keeping(), loader(tokens(*[(1, 4)] * 20))
        peak = peak_bytes(lambda: trainer.fit(task, loader(tokens((1, 4))), held_out))
        return peak, [kept.pop().cumsum(1) for _ in range(40)]

    kept = []
    (peak, own), (plain, true) = run(le.ActivationCheckpointing(memory_budget="16MiB")), run()
    torch.testing.assert_close(own, true)
    assert peak < plain
