"""``micro_batch_size="auto"``: a run that meets the limit equals one that knew the size."""

import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from lightning_efficient._shared.context import context_of
from tests.accumulation.regression import Regression, fit, make_batches
from tests.simulated_device import make_simulated_trainer
from tests.stack import SaveAfterBatch
from tests.trainers import MemoryLogger, loader, make_trainer

FIXTURE = Path(__file__).parents[2] / "fixtures" / "accumulator_format_2.ckpt"
SIZE = "accumulation/micro_batch_size"


def fail(*_):
    raise torch.OutOfMemoryError("Tried to allocate 20.00 MiB.")


class Stateful(L.LightningModule):
    """Its loss depends on all that a pass changes, so it splits only with `exact=False`.

    A row whose first entry is 9 takes memory.
    """

    def __init__(self, limit=99, where="backward"):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Tanh()) for _ in range(3)
        )
        self.register_buffer("small", torch.zeros(()))
        self.register_buffer("large", torch.zeros(2**15))
        self.generator, self.calls, self.sizes = torch.Generator(), 0, []
        self.limit, self.where = limit, where

    def on_train_batch_start(self, batch, batch_idx):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(10 * batch_idx + self.global_rank)

    def training_step(self, batch, batch_idx):
        x, is_too_large = batch.pop("x"), len(batch["wide"]) > self.limit
        is_too_large &= bool((x[:, 0] == 9).any())
        self.calls += 1
        self.sizes.append(len(x))
        self.small += 1
        self.large.data += 1
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator).item()
        x = x.mul_(0.1) + batch["wide"].add_(1)[:, :4] * noise + (self.small + self.large[0]).sin()
        self.log("rows", float(len(x)), reduce_fx="sum", on_epoch=True)
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index == 1 and is_too_large:  # in backward, the last block has its gradient by then
                fail() if self.where == "forward" else x.register_hook(fail)
        return F.mse_loss(x.float(), torch.ones_like(x).float()) * (1 + self.calls % 3)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def batches(sizes, seed=0):
    """In a negative size, the last row but one is costly."""
    torch.manual_seed(seed)
    made = [{"x": torch.randn(abs(n), 4), "wide": torch.zeros(abs(n), 2**13)} for n in sizes]
    for batch, size in zip(made, sizes, strict=True):
        batch["x"][-2, 0] = 9 if size < 0 else 0
    return made


class Sizes(L.Callback):
    """Sets the sizes in advance, as a memory budget would."""

    def __init__(self, sizes):
        self.sizes = sizes

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        context_of(pl_module).planned_part_size = self.sizes[batch_idx]


def train(model, data, *callbacks, length=2, size="auto", others=False, make=make_trainer, **rest):
    logger, ckpt_path = MemoryLogger(), rest.pop("ckpt_path", None)
    callbacks = [
        le.GradientAccumulator(length, weight="samples", micro_batch_size=size, exact=False),
        *callbacks,
    ]
    if others:
        callbacks += [le.ActivationCheckpointing(), le.GradientCompression()]
        rest["plugins"] = le.LossScalingPrecision(init_scale=64, growth_interval=1)
    trainer = make(callbacks=callbacks, logger=logger, log_every_n_steps=1, **rest)
    trainer.fit(model, loader(data), ckpt_path=ckpt_path)
    state = {name: value.cpu() for name, value in model.state_dict().items()}
    return state | {"calls": model.calls, "sizes": model.sizes}, logger.history


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("length", [1, 3])
def test_failed_attempts_leave_no_trace(where, length, caplog):
    sizes = [6, -11, 8, 5]
    result = train(Stateful(3, where), batches(sizes), length=length)
    assert "Out of memory with 6 samples at once. Trying 3." in caplog.messages
    assert_identical(
        result, train(Stateful(), batches(sizes), Sizes([None, 3, 3, 3]), length=length)
    )
    assert result[0]["sizes"] == [6, 3, 3, 3, 2, 3, 3, 2, 3, 2]
    assert [*result[1][SIZE].values()] == ([6, 3, 3, 3] if length == 1 else [3, 3])


def test_a_failure_on_the_first_batch_equals_a_fixed_size():
    result, _ = train(Stateful(2), batches([-8, 5, 7]))
    torch.testing.assert_close(result, train(Stateful(), batches([-8, 5, 7]), size=2)[0])


def one_rank_fails(where, ddp, make=make_trainer):
    """In the last batch of the second window, whose backward pass DDP reduces in many buckets."""
    rank = dist.get_rank()
    sizes, known = [5, 4 + rank, 6, -7 if rank == 1 else 3, 6, 5], [None] * 3 + [2] * 3
    settings = {"others": True, "ddp": {"bucket_cap_mb": 1e-5, **ddp}, "make": make}
    result = train(Stateful(2, where), batches(sizes, rank), **settings)
    sizing = Sizes(known if rank == 1 else [None] * 6)
    assert_identical(result, train(Stateful(), batches(sizes, rank), sizing, **settings))
    assert [*result[1][SIZE].values()] == [4, 2, 2]
    return {name: value for name, value in result[0].items() if name.startswith("blocks")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "where", "ddp"),
    [
        (2, "forward", {}),
        (2, "backward", {"gradient_as_bucket_view": True}),
        (3, "backward", {"find_unused_parameters": True}),
    ],
)
def test_one_rank_alone_runs_out_with_all_the_other_pieces(ranks, world_size, where, ddp):
    first, *others = ranks(world_size).run(one_rank_fails, where, ddp)
    assert_identical(others, [first] * len(others))
    assert not torch.equal(first["blocks.0.0.weight"], Stateful().blocks[0][0].weight)


@pytest.mark.slow
def test_the_same_on_another_device(simulated):
    """In forward only: any exception on that device's backward thread aborts the process."""
    assert_identical(*simulated(2).run(one_rank_fails, "forward", {}, make_simulated_trainer))


class Branching(Regression):
    """Only an attempt that fails uses the extra layer."""

    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.ones((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)["loss"]
        if len(batch) <= 2:
            return loss
        loss.register_hook(fail)
        return loss * self.extra

    def on_before_optimizer_step(self, optimizer):
        pass


def fail_on_a_branch():
    model, data = Branching(), make_batches([2 + dist.get_rank(), 2])
    accumulator = le.GradientAccumulator(micro_batch_size="auto")
    fit(model, data, accumulator, ddp={"find_unused_parameters": True})
    return model.state_dict()


def test_ddp_gets_a_gradient_for_what_only_a_failed_attempt_reached(ranks):
    first, second = ranks(2).run(fail_on_a_branch)
    assert_identical(first, second)
    assert first["extra"] == 1


def save_and_resume(path):
    rank = dist.get_rank()
    sizes = [6, -6 if rank else 6, 6, 6]
    saving, _ = train(Stateful(3), batches(sizes), SaveAfterBatch(path, 2))
    resumed = Stateful()
    train(resumed, batches(sizes), ckpt_path=path)
    return saving["sizes"][-2:], resumed.sizes


def test_the_smallest_size_of_any_rank_is_saved(ranks, tmp_path):
    assert ranks(2).run(save_and_resume, tmp_path / "2.ckpt") == [([3, 3], [3, 3])] * 2


@pytest.mark.parametrize(("size", "expected"), [("auto", [3, 2]), (2, [2, 2, 1])])
def test_a_checkpoint_of_format_2_opens_and_a_number_overrides_its_size(size, expected):
    """Never regenerate the fixture."""
    sizes = []
    model, accumulator = Regression(), le.GradientAccumulator(2, micro_batch_size=size, exact=False)
    model.net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    fit(model, make_batches([5, 5]), accumulator, ckpt_path=FIXTURE)
    assert sizes == expected
    with pytest.raises(ValueError, match="micro_batch_size"):
        accumulator.load_state_dict({"version": 2, "window": None})


def test_the_cpus_own_error_is_met_and_the_failed_attempt_is_freed():
    class Greedy(Regression):
        def training_step(self, batch, batch_idx):
            held = torch.ones(len(batch), 2**16, requires_grad=True).exp()
            torch.empty(2**60 if len(batch) > 2 else 0, dtype=torch.uint8)
            return super().training_step(batch, batch_idx)["loss"] + 0 * held[0, 0].detach()

    model, accumulator = Greedy(), le.GradientAccumulator(micro_batch_size="auto")
    peak = peak_bytes(lambda: fit(model, make_batches([8]), accumulator))
    assert accumulator.state_dict()["micro_batch_size"] == 2
    assert peak < 1.05 * (2 * 8 * 2**18)  # the first attempt's two tensors


def test_when_nothing_fits_the_error_says_what_else_to_try():
    with pytest.raises(torch.OutOfMemoryError, match=r"single sample.*ActivationCheckpointing"):
        train(Stateful(0), batches([-5]))


def test_other_errors_are_not_retried():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fit(
            Regression(),
            [torch.ones(4, 2).double()],
            le.GradientAccumulator(micro_batch_size="auto"),
        )


def test_a_change_that_cannot_be_undone_is_not_trained_on():
    class Late(Regression):
        def training_step(self, batch, batch_idx):
            if batch_idx:
                fail(batch.mul_(2))
            return super().training_step(batch, batch_idx)

    with pytest.raises(torch.OutOfMemoryError, match="cannot be started over"):
        fit(Late(), make_batches([5000] * 2), le.GradientAccumulator(micro_batch_size="auto"))


def test_a_retry_restores_a_long_log_a_resized_buffer_and_a_replaced_one():
    class Observing(Regression):
        def training_step(self, batch, batch_idx):
            self.history.append(len(batch))
            self.ranges.resize_(len(self.ranges) + 1).fill_(1)
            self.total = self.total + len(batch)
            return fail() if len(batch) > 2 else super().training_step(batch, batch_idx)

    model = Observing()
    model.history = [0] * 1000
    model.register_buffer("ranges", torch.zeros(0))
    model.register_buffer("total", torch.zeros(()))
    fit(model, make_batches([2, 8]), le.GradientAccumulator(micro_batch_size="auto", exact=False))
    assert (model.history[1000:], len(model.ranges), model.total) == ([2] * 5, 5, 10)


def test_a_large_tensor_that_no_step_writes_is_copied_for_the_first_batch_only():
    class Watching(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.profile = torch.profiler.profile(record_shapes=True, acc_events=True)
            self.profile.start()

        def on_train_batch_end(self, *args):
            self.profile.stop()
            events = (each for each in self.profile.events() if [2**15] in each.input_shapes)
            seen.append({each.name.removeprefix("aten::") for each in events} - {"detach"})

    model, seen = Watching(), []
    model.register_buffer("table", torch.zeros(2**15))
    fit(model, make_batches([2, 2]), le.GradientAccumulator(micro_batch_size="auto"))
    assert "copy_" in seen[0]
    assert not seen[1]


def communicate():
    class Gathering(Regression):
        def training_step(self, batch, batch_idx):
            dist.all_reduce(batch)
            return super().training_step(batch, batch_idx)

    def fit_in_parts(model, exact):
        accumulator = le.GradientAccumulator(micro_batch_size="auto", exact=exact)
        fit(model, make_batches([4]), accumulator, Sizes([None if exact else 2]))

    class Overflowing(Gathering):
        def training_step(self, batch, batch_idx):
            return fail(super().training_step(batch, batch_idx))

    with pytest.raises(ValueError, match="communicates with other ranks"):
        fit_in_parts(Gathering(), exact=False)
    with pytest.raises(torch.OutOfMemoryError, match=r"cannot be started over.*communicated"):
        fit_in_parts(Overflowing(), exact=True)


def test_a_step_that_communicates_is_refused_before_it_can_hang(ranks):
    ranks(2).run(communicate)


def test_a_real_device_runs_out(device):
    class Hungry(Regression):
        def training_step(self, batch, batch_idx):
            if device == "cuda":
                third = torch.cuda.get_device_properties(self.device).total_memory // 3
            else:  # a host promises more than it has
                third = 2**57 if len(batch) > 2 else 0
            torch.empty(len(batch) * third, dtype=torch.uint8, device=self.device)
            return super().training_step(batch, batch_idx)

    data, model, whole = make_batches([8, 8]), Hungry(), Regression()
    accumulator = le.GradientAccumulator(micro_batch_size="auto")
    fit(model, data, accumulator, accelerator=device)
    fit(whole, data)
    assert accumulator.state_dict()["micro_batch_size"] <= 2
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
