"""CUDA's allocator, fused attention, cuDNN and Inductor. A CPU runs what it can."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.activation_models import ResNet, Transformer
from benchmarks.activation_referee import peak_bytes
from lightning_efficient import ActivationCheckpointing, GradientAccumulator, checkpoint_modules
from lightning_efficient.activations.planner.operators import allocated_size
from tests.activations.models import WIDTH, Block, Stack, Task, fit, random_batches

pytestmark = pytest.mark.filterwarnings("ignore:RNN module weights are not")

# `n` scales them down, for a CPU.
WORKLOADS = {
    "transformer": lambda n: (
        Transformer(8, 256 // n),
        [torch.randint(256, (32 // n, 256 // n**2))],
    ),
    "resnet": lambda n: (
        ResNet((3, 3, 2), 32 // n),
        [torch.randn(64 // n, 3, 64 // n, 64 // n), torch.randint(10, (64 // n,))],
    ),
}


def allocator_peak(model, loss, device):
    loss().backward()  # the first step makes workspaces that last
    model.zero_grad()
    return peak_bytes(lambda: loss().backward(), device)


@pytest.mark.parametrize("size", [1, 513, 3 * 2**20 + 1, 11 * 2**20 + 1, 20 * 2**20 + 1])
def test_the_allocators_rounding(device, size):
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()) if device == "cuda" else nullcontext():
        allocated = peak_bytes(lambda: torch.empty(size, dtype=torch.uint8, device=device), device)
    assert allocated == allocated_size(size, device)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_predicted_peaks_are_the_allocators(device, workload, bf16):
    model, batch = WORKLOADS[workload](1 if device == "cuda" else 4)
    model, batch = model.to(device), [tensor.to(device) for tensor in batch]

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            return model(*batch)

    unwrapped = allocator_peak(model, loss, device)
    budget = "75%" if device == "cuda" else "90%"  # where a kernel's scratch space weighs more
    plan = checkpoint_modules(model, memory_budget=budget, step=loss, accumulates=False).plan
    peak = allocator_peak(model, loss, device)
    figures = f"unwrapped {unwrapped}, with the plan {peak}\n{plan}"
    assert plan.checkpointed_modules
    assert peak <= 1.03 * plan.budget, figures
    assert plan.unwrapped_peak == pytest.approx(unwrapped, rel=0.05), figures
    assert plan.predicted_peak == pytest.approx(peak, rel=0.05), figures


class Hungry(Block):
    """For more than 20 samples, its backward pass asks the allocator for a petabyte."""

    def forward(self, x):
        def allocate(gradient):
            torch.empty(2**50 if len(gradient) > 20 else 1, dtype=torch.uint8, device=x.device)

        hidden = self.layers[0](x)
        hidden.register_hook(allocate)  # it runs after the block has been recomputed
        return x + self.layers[1:](hidden)


@pytest.mark.parametrize("budget", [None, "1GB"])
def test_a_backward_pass_that_really_runs_out_of_memory(budget, device):
    kinds = iter([Block, Hungry, Block])
    task, plain, batches = Task(Stack(lambda: next(kinds)())), Task(), random_batches(64, 64)
    plain.load_state_dict(task.state_dict())
    callback = ActivationCheckpointing("net.blocks.*", memory_budget=budget)
    fit(task, batches, callback, GradientAccumulator(micro_batch_size="auto"), accelerator=device)
    fit(plain, batches, accelerator=device)
    torch.testing.assert_close(task.state_dict(), plain.state_dict())


def gradients(model, x, steps=4):
    """Summed over enough steps for each block to be past its first calls."""
    torch.manual_seed(0)
    for _ in range(steps):
        model(x).float().square().mean().backward()
    return torch.cat([parameter.grad.flatten().float() for parameter in model.parameters()])


def assert_same_gradients(model, x, tolerance, choice=frozenset()):
    """Beyond how much the unwrapped model differs from itself."""
    wrapped, again = copy.deepcopy(model), copy.deepcopy(model)
    handle = checkpoint_modules(wrapped, "blocks.*")
    for forward in handle.forwards.values():
        forward.choose(choice)
    actual, expected = gradients(wrapped, x), gradients(model, x)
    handle.remove()  # which waits for the last verifications
    noise = (gradients(again, x) - expected).norm()
    assert (actual - expected).norm() <= tolerance * expected.norm() + 3 * noise


class Attention(nn.Module):
    def __init__(self, backend, dropout):
        super().__init__()
        self.backend, self.dropout, self.project = backend, dropout, nn.Linear(128, 3 * 128)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(self.backend):
            attended = F.scaled_dot_product_attention(
                *heads, dropout_p=self.dropout, is_causal=True
            )
        return x + F.dropout(attended.transpose(1, 2).flatten(2), self.dropout)


@pytest.mark.parametrize("keeps_attention", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_fused_attention_is_replayed_without_a_false_alarm(device, kind, dropout, keeps_attention):
    if device == "cpu" and (kind != "flash" or dropout):
        pytest.skip("a CPU has only flash attention, without dropout")
    backend = getattr(SDPBackend, f"{kind.upper()}_ATTENTION")
    model = Stack(lambda: Attention(backend, dropout)).to(device, torch.bfloat16)
    x = torch.randn(4, 200 if device == "cuda" else 8, 128, device=device, dtype=torch.bfloat16)
    name = f"_scaled_dot_product_{kind}_attention" + ("_for_cpu" if device == "cpu" else "")
    kept = {(name, 0)} if keeps_attention else ()
    assert_same_gradients(model, x, 0.02, frozenset(kept))


class MessagePassing(nn.Module):
    """A GPU adds with atomics, so in an order that differs from run to run."""

    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(64, 64), nn.Linear(64, 64)
        self.register_buffer("edges", torch.randint(512, (2, 2**15)))

    def forward(self, x):
        received = torch.zeros_like(x).index_add(0, self.edges[1], self.message(x)[self.edges[0]])
        return x + self.update(F.layer_norm(received, [64]).relu())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-2), (torch.bfloat16, 0.1)])
def test_nondeterministic_kernels_raise_no_false_alarm(device, dtype, tolerance):
    """One ReLU that tips moves the gradient by far more than the rounding that tipped it."""
    model = Stack(MessagePassing).to(device, dtype)
    x = torch.randn(512, 64, device=device, dtype=dtype)
    assert_same_gradients(model, x, tolerance)


class Recurrent(nn.Module):
    def __init__(self, layers, dropout):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, num_layers=layers, dropout=dropout)

    def forward(self, x):
        return x + F.dropout(self.lstm(x)[0], 0.2)


def test_a_block_with_cudnns_own_dropout_is_left_unwrapped(device):
    model, x = Stack(lambda: Recurrent(2, 0.5)).to(device), torch.randn(16, 8, 32, device=device)
    handle = checkpoint_modules(wrapped := copy.deepcopy(model))
    warns = pytest.warns(UserWarning, match=r"`blocks.\d` is left unwrapped.*cuDNN")
    with warns if device == "cuda" else nullcontext():
        actual = gradients(wrapped, x)
    assert len(handle.plan.checkpointed_modules) == (0 if device == "cuda" else 3)
    torch.testing.assert_close(actual, gradients(model, x))


@pytest.mark.parametrize("choice", [frozenset(), frozenset({("_cudnn_rnn", 0)})])
def test_single_recurrent_layers_with_dropout_between_them_are_the_fix(device, choice):
    model, x = Stack(lambda: Recurrent(1, 0.0)).to(device), torch.randn(16, 8, 32, device=device)
    assert_same_gradients(model, x, 1e-5, choice)
    plan = checkpoint_modules(model, step=lambda: model(x).sum()).plan
    assert plan.recomputed_flops == 3 * 2 * 16 * 8 * 2 * 4 * 32 * 32


class Flex(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.project = attend, nn.Linear(128, 3 * 128)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return x + F.gelu(self.attend(*heads).transpose(1, 2).flatten(2))


def test_flex_attention_under_a_budget(device):
    # On a CPU, flex attention has no backward pass.
    attend = flex_attention if device == "cuda" else F.scaled_dot_product_attention
    model = Stack(lambda: Flex(attend), depth=12).to(device)
    wrapped, x = (
        copy.deepcopy(model),
        torch.randn(8 if device == "cuda" else 2, 128, 128, device=device),
    )
    with warnings.catch_warnings(action="ignore"):  # that it is not compiled
        handle = checkpoint_modules(wrapped, memory_budget="70%", step=lambda: wrapped(x).sum())
        actual, expected = gradients(wrapped, x), gradients(model, x)
    assert handle.plan.checkpointed_modules
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.sweep
@pytest.mark.parametrize("budget", [None, "70%"])
def test_inductor(budget, device):
    """Every other block has buffers, and so runs between two compiled graphs."""
    torch.compiler.reset()
    middles = iter([nn.Dropout(), nn.BatchNorm1d(4 * WIDTH)] * 3)
    model = Stack(lambda: Block(nn.GELU(), next(middles)), depth=6).to(device)
    wrapped, x = copy.deepcopy(model), torch.randn(2048, WIDTH, device=device)
    settings = {"memory_budget": budget, "step": lambda: wrapped(x).sum()}
    with warnings.catch_warnings(action="ignore"), config.patch(fallback_random=True):
        # On a CPU, Inductor would spend a minute compiling C++.
        wrapped.compile(backend="inductor" if device == "cuda" else "aot_eager")
        handle = checkpoint_modules(wrapped, **settings)
        actual, expected = gradients(wrapped, x), gradients(model, x)
    handle.remove()
    assert handle.plan.checkpointed_modules
    assert (actual - expected).norm() <= 1e-4 * expected.norm()
    torch.testing.assert_close(wrapped.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
