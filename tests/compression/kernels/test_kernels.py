"""The wire format and the three sets of kernels, without ranks."""

import itertools
import math
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_efficient._compat.torch_ops import DispatchMode
from lightning_efficient.compression.gradients.exchange import decode
from lightning_efficient.compression.kernels import Code, Selection, choice, torch_kernels
from lightning_efficient.compression.kernels.choice import KernelChoice, load_kernels
from lightning_efficient.compression.kernels.sample import Case, random_group, run_sample
from lightning_efficient.compression.kernels.torch_kernels import quantize
from lightning_efficient.compression.wire.codec import DamagedMessageError, Entries
from lightning_efficient.compression.wire.layout import LENGTH, OFFSET, POSITION, TILE
from tests.commands import ROOT, python
from tests.compression.probe import INTERPRETED, needs_interpreter

pytestmark = INTERPRETED

CPU = torch.device("cpu")
ENCODINGS = ["exponent", "sign", "bfloat16", "float32"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
FUSED = [
    pytest.param(("numba", "cpu"), id="numba"),
    pytest.param(("triton", "cpu"), id="triton-interpreted", marks=needs_interpreter),
    pytest.param(("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
]
ALL = [
    *FUSED,
    pytest.param(("torch", "cpu"), id="torch"),
    pytest.param(("torch", "cuda"), id="torch-cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=ALL)
def path(request):
    name, device = request.param
    return SimpleNamespace(name=name, kernels=load_kernels(name), device=torch.device(device))


OPERATORS = SimpleNamespace(kernels=torch_kernels, device=CPU)


def random_entries(length, count, encoding, decades=3):
    positions = torch.tensor(sorted(random.sample(range(length), count)), dtype=torch.int64)
    values = (torch.randint(2, (count,)) * 2 - 1) * 10 ** ((torch.rand(count) - 0.5) * decades)
    return Entries(positions, quantize(values, encoding, 0.37))


def space(path, length, shards=1):
    dtype = torch.int32 if (shards + 1) * length < 2**31 else torch.int64
    return SimpleNamespace(shard_length=length, device=path.device, position_dtype=dtype)


def encode(path, entries, length, encoding, shards=1):
    """The words, and each message's start, size and entries."""
    layout = space(path, length, shards)
    bounds = torch.searchsorted(entries.positions, torch.arange(shards + 1) * length)
    positions, values = (torch.cat([part, part.new_zeros(5)]).to(path.device) for part in entries)
    padded = Entries(positions.to(layout.position_dtype), values)
    selection = Selection(padded, bounds.to(path.device), None)
    words, ends = (part.cpu() for part in path.kernels.encode(selection, layout, encoding))
    return words[: ends[-1]], ends[:-1].numpy(), ends.diff().numpy(), bounds.diff().numpy()


def read(path, message, length, encoding):
    layout, code = space(path, length, len(message[1])), Code(encoding, float(np.float32(0.37)))
    positions, values = decode(path.kernels, message[0].to(path.device), *message[1:], layout, code)
    return Entries(positions.cpu().long(), values.cpu())


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_round_trip_and_identical_messages(path, encoding):
    random.seed(0)
    edges = [(1, 0, 1), (1, 1, 1), (1024, 1024, 1), (1100, 1025, 1), (2**31 + 5, 40, 1)]
    edges += [(2**38, 2, 1), (9, 3, 5), (2000, 3500, 3)]
    draws = 2 if (path.name, path.device) == ("triton", CPU) else 40
    lengths = [random.randint(1, 3000) for _ in range(draws)]
    drawn = [(n, int(n * random.random() ** 3), random.choice([1, 3])) for n in lengths]
    for length, count, shards in edges + drawn:
        entries = random_entries(shards * length, count, encoding, random.choice([0, 3, 70]))
        if count and random.random() < 0.5:
            entries.positions[-1] = shards * length - 1
        message = encode(path, entries, length, encoding, shards)
        assert torch.equal(message[0], encode(OPERATORS, entries, length, encoding, shards)[0])
        torch.testing.assert_close(read(path, message, length, encoding), entries, rtol=0, atol=0)


def test_a_message_that_can_be_checked_by_hand():
    entries = Entries(torch.tensor([5, 6, 16]), torch.tensor([1.0, -2.0, 2.0]))
    start, position, settings, bits = encode(OPERATORS, entries, 32, "exponent")[0].tolist()
    assert (start, position, settings) == (3, 5, 1 | 1 << 5 | 127 << 11)
    # Gaps 0, 0, 9 and symbols 0, 5, 0: their low bits, then their halves in unary, by turns.
    assert f"{bits:b}"[::-1] == "001" + "010" + "1" + "1" + "1" + "001" + "00001" + "1"


@pytest.mark.parametrize("density", [1e-4, 1e-3, 0.008, 0.03, 0.1, 0.3, 0.5])
def test_positions_cost_little_more_than_their_entropy(density):
    count, length = 20_000, int(20_000 / density)
    words = encode(OPERATORS, random_entries(length, count, "sign"), length, "sign")[0]
    entropy = -length * sum(p * math.log2(p) for p in (density, 1 - density))
    assert 32 * len(words) - count <= 1.06 * entropy


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("count", [5000, 9000, 9800, 10_000])
def test_no_density_costs_much_more_than_a_bit_an_entry_over_dense(encoding, count):
    entries = random_entries(10_000, count, encoding, decades=70)
    words = encode(OPERATORS, entries, 10_000, encoding)[0]
    assert 32 * len(words) <= 10_000 * ((32 if encoding == "float32" else 16) + 1.13)


def test_exponent_rounds_to_the_nearest_power_of_two():
    values = torch.tensor([1.0, 1.49, 1.5, -2.9, -3.1, 0.07])
    assert quantize(values, "exponent", 0).tolist() == [1, 1, 2, -2, -4, 0.0625]


@pytest.mark.parametrize("encoding", ["exponent", "float32"])
def test_a_truncated_or_miscounted_message_is_refused(path, encoding):
    if path.device != CPU:
        pytest.skip("on a GPU this is an assertion that ends the process")
    entries = random_entries(50_000, 1500, encoding)
    words, starts, sizes, counts = encode(path, entries, 50_000, encoding)
    damaged = [(words[:-1], starts, sizes, counts), (words, starts, sizes, 0 * counts)]
    damaged += [(words[:n], starts, np.array([n]), counts) for n in (0, 2, 200, len(words) - 1)]
    damaged += [(words, starts, sizes, counts + more) for more in (-1501, -1, 1, 1000, 10**9)]
    for message in damaged:
        with pytest.raises(DamagedMessageError, match="truncated or damaged"):
            read(path, message, 50_000, encoding)
    with pytest.raises(DamagedMessageError):
        read(path, (words, starts, sizes, counts), int(entries.positions[-1]), encoding)


def test_any_damage_is_refused_or_decodes_to_positions_in_order(path):
    if path.device != CPU:
        pytest.skip("on a GPU this is an assertion that ends the process")
    random.seed(0)
    words, *sizes = encode(path, random_entries(50_000, 1500, "exponent"), 50_000, "exponent")
    refused = 0
    for trial in range(6 if path.name == "triton" else 300):
        damaged = words.clone()
        damaged[trial % 6 if trial % 12 < 6 else random.randrange(len(words))] = random.choice(
            [-1, 0, random.randint(-(2**31), 2**31 - 1)]
        )
        try:
            positions = read(path, (damaged, *sizes), 50_000, "exponent").positions
        except DamagedMessageError:
            refused += 1
        else:
            assert (
                positions.diff(prepend=torch.tensor([-1]), append=torch.tensor([50_000])) > 0
            ).all()
    assert refused > 0


@pytest.mark.sweep
@pytest.mark.parametrize("path", FUSED, indirect=True)
@pytest.mark.parametrize("index", range(8))
def test_a_whole_step_agrees_bit_for_bit_with_the_operators(path, index):
    encoding, world_size = ENCODINGS[index // 2], 2 + index % 2
    dtype = DTYPES[(index + index // 4) % (2 if path.name == "numba" else 4)]
    case = Case(path.device, dtype, index in (0, 1, 3, 4), encoding, world_size, index % 3 == 0)
    case = case._replace(position_dtype=torch.int64 if index in (1, 6) else torch.int32)
    results = run_sample(path.kernels, case)
    assert results["sender's positions (aligned)"].dtype == case.position_dtype
    torch.testing.assert_close(results, run_sample(torch_kernels, case), rtol=0, atol=0)
    assert all(result for name, result in results.items() if "checks" in name)


def small_group(path, relative, world_size=2, dtype=torch.float32):
    case = Case(path.device, dtype, relative, "float32", world_size, has_unused=False)
    return random_group(case, [1, 63, 1024, 2100], seed=1)


@pytest.mark.sweep
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("threshold", [0.0, 1.0, 3.7, math.inf])
def test_select_and_commit_against_their_definition(path, relative, threshold):
    group, criterion = small_group(path, relative)
    criterion, layout = criterion._replace(threshold=threshold), group.layout
    gradient = layout.segments[0] * (1 / 3)
    total, root = group.residual + gradient, 1
    if relative:
        root = (0.99 * group.second_moment + 0.01 * gradient.square()).sqrt()
    expected = total * (total.abs() >= threshold * root)

    selection = path.kernels.select(group, criterion, layout.length)
    sent = Entries(*(part[: selection.bounds[-1]] for part in selection.entries))
    assert torch.equal(sent.values, expected[expected != 0])
    assert float(selection.squared_norm) == pytest.approx(float(gradient.square().sum()), rel=1e-5)
    path.kernels.commit(group, criterion, sent, Entries(sent.positions, 2 * sent.values))
    assert torch.equal(group.residual, total - expected)
    torch.testing.assert_close(layout.segments[0], 3 * expected * float(criterion.factors[1]))
    if relative:
        torch.testing.assert_close(group.second_moment, root.square())


def test_more_entries_than_the_capacity_are_counted_and_not_written(path):
    group, criterion = small_group(path, relative=True, world_size=3)
    whole, cut = (path.kernels.select(group, criterion, n) for n in (group.layout.length, 10))
    assert cut.bounds[-1] == whole.bounds[-1] > 10 == len(cut.entries.values)
    assert path.kernels.encode(cut, group.layout, "float32").bounds[-1] < 30


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1e35])
def test_select_finds_any_non_finite_value_in_any_shard(path, poison):
    for index in (0, 500, -1):
        group, criterion = small_group(path, relative=True, world_size=3)
        criterion = criterion._replace(threshold=30.0)  # Triton's interpreter lists entries slowly
        group.layout.segments[0][index] = poison
        assert path.kernels.select(group, criterion, 100).squared_norm.isnan()


def test_the_operators_sum_no_more_than_a_chunk_at_once(monkeypatch):
    """A GPU sums flags in a copy that is eight times their size."""
    lengths = []

    class Sums(DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.sum, torch.ops.aten.count_nonzero):
                lengths.append(args[0].numel())
            return func(*args, **(kwargs or {}))

    group, criterion = small_group(OPERATORS, relative=True)
    whole = torch_kernels.select(group, criterion, 10).bounds
    monkeypatch.setattr(torch_kernels, "CPU_CHUNK", 500)
    with Sums():
        assert torch_kernels.select(group, criterion, 10).bounds[-1] == whole[-1]
    assert max(lengths) == 500


@pytest.mark.sweep
@pytest.mark.parametrize("path", FUSED[1:], indirect=True)
@pytest.mark.parametrize("variant", ["unused parameters", "64-bit positions"])
def test_the_self_check_finds_a_fault_in_a_rare_variant(path, variant, monkeypatch):
    def commit(group, criterion, *entries, intact=path.kernels.commit):
        intact(group, criterion, *entries)
        is_wide = group.layout.position_dtype == torch.int64
        group.residual[0] += (
            is_wide if variant == "64-bit positions" else criterion.used is not None
        )

    monkeypatch.setattr(path.kernels, "commit", commit)
    monkeypatch.setattr(choice, "_fault", choice._fault.__wrapped__)  # past its cache
    device = torch.empty(0, device=path.device).device
    case = Case(device, torch.float32, False, "float32", 2, has_unused=False)
    chosen = KernelChoice("triton", [case])
    if variant == "unused parameters":
        assert "residual" in chosen.fault
        return
    layout = random_group(case, [8], seed=0)[0].layout
    assert (chosen.fault, chosen.for_layout(layout)) == (None, path.kernels)
    layout.position_dtype = torch.int64
    with pytest.warns(UserWarning, match="With 64-bit positions.*residual"):
        assert chosen.for_layout(layout) is torch_kernels


@pytest.mark.parametrize("world_size", [3, 8])
def test_shards_partition_a_group_evenly(world_size):
    case = Case(CPU, torch.float32, False, "float32", world_size, has_unused=False)
    layout = random_group(case, [1, 63, 1024, 5000, 140_001], seed=0)[0].layout
    tiles = layout.tiles.tolist()
    offsets = [range(tile[OFFSET], tile[OFFSET] + tile[LENGTH]) for tile in tiles]
    assert sorted(itertools.chain(*offsets)) == [*range(layout.length)]
    assert all(a[POSITION] + a[LENGTH] <= b[POSITION] for a, b in itertools.pairwise(tiles))
    assert layout.shard_length <= layout.length / world_size + 2 * TILE


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="Triton is for Linux")
def test_every_triton_kernel_compiles_for_two_gpus(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    output = python("-m", "tests.compression.kernels.compile_triton", 80, 90, cwd=ROOT)
    kernels = "_commit _commit_sums _list _mark _measure _read _set_bits _write"
    assert output.count(f"COMPILED {kernels}") == 2
