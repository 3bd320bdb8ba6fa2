"""``memory_budget="auto"`` and ``device_memory``: everything together stays within the total."""

import gc
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from lightning_efficient.activations.planner import capacity
from lightning_efficient.activations.planner.capacity import bytes_on, optimizer_footprint
from tests.activations.models import WIDTH, Block, Stack, Task, fit, random_batches
from tests.activations.planner.profiled import Heavy, heavy_batches, run_peak
from tests.simulated_device import DEVICE

MIB, GIB, CPU = 2**20, 2**30, torch.device("cpu")
WEIGHTS = sum(parameter.nbytes for parameter in Heavy().parameters())


def train_within(total, *others, rows=224):
    callback, batches = le.ActivationCheckpointing(device_memory=total), heavy_batches(4, rows)
    peak = WEIGHTS + batches[0].nbytes + run_peak(Heavy(), batches, callback, *others)
    plan = callback.plan
    assert 0.85 * total < peak <= total - 0.9 * plan.outside_step["Margin"], f"{peak}\n{plan}"
    assert plan.checkpointed_modules
    assert plan.budget + sum(plan.outside_step.values()) == plan.device_memory == total
    return plan


def test_weights_state_gradients_and_activations_fit_the_total():
    plan = train_within(5 * MIB, le.GradientAccumulator(2))
    for row in "Device memory +5.0 MiB", "- Weights", "- Optimizer +1.5 MiB", "- Margin":
        assert re.search(f"^{row}", str(plan), re.MULTILINE)
    assert "including temporaries (Optimizer)" in str(plan)


def train_within_on_ranks():
    fit(Task(), random_batches(8, 8), le.GradientCompression())  # compiles the kernels
    plan = train_within(14 * MIB, le.GradientCompression(), rows=640)
    assert plan.outside_step["DDP's buckets"] == WEIGHTS
    assert plan.outside_step["Gradient compression"] == 2 * WEIGHTS

    fit(Task(), random_batches(8), callback := le.ActivationCheckpointing(memory_budget="auto"))
    share = capacity.available_on_host() / dist.get_world_size()
    assert callback.plan.device_memory == pytest.approx(share, rel=0.25)


@pytest.mark.slow
def test_buckets_and_residuals_count_and_ranks_share_the_host(ranks):
    ranks(2).run(train_within_on_ranks)


@pytest.mark.parametrize("names_optimizer", [False, True])
def test_the_function(names_optimizer):
    model, batches, total = Heavy(), heavy_batches(2), 5 * MIB
    optimizer = (torch.optim.SGD if names_optimizer else torch.optim.AdamW)(model.parameters())

    def train():
        settings = {"device_memory": total, "optimizer": optimizer if names_optimizer else None}
        le.checkpoint_modules(model, step=lambda: model.loss(batches[0]), **settings)
        for _ in range(2):
            optimizer.zero_grad()
            le.accumulate(model, batches, model.loss)
            optimizer.step()

    assert 0.85 * total < WEIGHTS + peak_bytes(train) <= 0.95 * total


def test_a_loss_scalers_copy_of_the_buffers_counts():
    model, x = Stack(lambda: Block(nn.BatchNorm1d(32))), torch.randn(8, 8)
    scaler = le.LossScaler(model)
    plan = le.checkpoint_modules(model, memory_budget="auto", step=lambda: model(x).sum()).plan
    copies = plan.outside_step["Loss scaling's copy of the buffers"]
    assert copies == sum(buffer.nbytes for buffer in model.buffers())
    scaler.close()


class ThreeMoments(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            for power in (1, 2, 3):
                state.setdefault(power, torch.zeros_like(parameter)).add_(parameter.grad, alpha=0.1)
            parameter.sub_(state[1] + torch.randn_like(parameter))


OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "momentum": lambda params: torch.optim.SGD(params, momentum=0.9, weight_decay=0.1),
    "AdamW": torch.optim.AdamW,
    "amsgrad, foreach": lambda params: torch.optim.Adam(params, amsgrad=True, foreach=True),
    "fused": lambda params: torch.optim.AdamW(params, fused=True),
    "Adafactor": torch.optim.Adafactor,
    "a class of one's own": ThreeMoments,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizers_memory_is_known_before_its_first_step(kind):
    parameters = [nn.Parameter(torch.randn(rows, 256)) for rows in (512, 1024, 256, 256)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer, random_state = OPTIMIZERS[kind](parameters), torch.get_rng_state()
    footprint = optimizer_footprint([optimizer], CPU, tries_any=True)
    assert not optimizer.state
    assert torch.get_rng_state().equal(random_state)
    optimizer.step()
    slack = 0.03 * sum(parameter.nbytes for parameter in parameters)
    assert footprint.lasting == pytest.approx(bytes_on(CPU, [optimizer.state.values()]), abs=slack)
    assert footprint.in_step == pytest.approx(peak_bytes(optimizer.step), abs=slack)


def test_a_total_that_is_too_small_names_what_takes_it():
    with pytest.raises(ValueError, match=r"device's 2.0 MiB \(Weights.*Optimizer, 1.5 MiB"):
        fit(Heavy(), heavy_batches(1), le.ActivationCheckpointing(device_memory="2MiB"))


V1, V2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/\n", f"{V2}memory.max": "max\n"}, 8),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                f"{V2}job/step/memory.max": "max\n",
                f"{V2}job/memory.max": 4 * GIB,
                f"{V2}job/memory.current": 3 * GIB,
                f"{V2}job/memory.stat": f"active_file 5\ninactive_file {GIB}\n",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/hidden\n",
                f"{V1}memory.limit_in_bytes": 4 * GIB,
                f"{V1}memory.usage_in_bytes": GIB,
            },
            3,
        ),
        ({"proc/self/cgroup": "4:memory:/\n", f"{V1}memory.limit_in_bytes": 2**63 - 4096}, 8),
    ],
)
def test_a_containers_limit_counts(files, expected, tmp_path):
    files = files | {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable:  {8 * MIB} kB\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert capacity.available_on_host(tmp_path) == expected * GIB


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device_memory": 24}, "needs a unit, as in '24GiB'"),
        ({"device_memory": "50%"}, "`device_memory` must be"),
        ({"device_memory": "24GiB", "memory_budget": "6GiB"}, "Give one of them"),
    ],
)
def test_bad_totals(settings, message):
    with pytest.raises(ValueError, match=message):
        le.ActivationCheckpointing(**settings)


def plan_on_a_twentieth_of_a_card():
    card = {
        "mem_get_info": lambda device: (79 * GIB, 80 * GIB),
        "memory_reserved": lambda device: 0,
        "get_per_process_memory_fraction": lambda device: 0.05,
    }
    model, x = Stack().to(DEVICE), torch.randn(8, WIDTH).to(DEVICE)
    with mock.patch.multiple(torch.get_device_module(DEVICE), create=True, **card):
        return le.checkpoint_modules(model, memory_budget="auto", step=lambda: model(x).sum()).plan


def test_the_margin_is_a_share_of_what_the_process_may_use(simulated):
    (plan,) = simulated(1).run(plan_on_a_twentieth_of_a_card)
    assert plan.budget == pytest.approx(0.9 * 4 * GIB, abs=MIB)
    assert plan.budget + sum(plan.outside_step.values()) == plan.device_memory


def test_auto_keeps_within_what_the_process_may_use(device):
    """A CPU has no such limit, so it is told one, for a model of 1/256 the size."""
    width, total, named = (1024, 4 * GIB, None) if device == "cuda" else (64, 16 * MIB, 16 * MIB)
    task = Task(Stack(lambda: Block(nn.GELU(), width=width), depth=12))
    callback = le.ActivationCheckpointing(memory_budget="auto", device_memory=named)
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(total / torch.cuda.mem_get_info()[1])
    try:
        fit(task, random_batches(*[8 * width] * 2, width=width), callback, accelerator=device)
    finally:
        if device == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert callback.plan.checkpointed_modules
    assert total / 2 < callback.plan.budget < total
    assert callback.plan.measured_peak <= callback.plan.budget
