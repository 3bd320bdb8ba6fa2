"""The wire format and the two sets of kernels, without ranks."""

import math
import random

import pytest
import torch

from lightning_efficient.compression import numba_kernels, torch_kernels
from lightning_efficient.compression.codec import Codec, quantize
from lightning_efficient.compression.shards import Shards
from lightning_efficient.compression.spans import Entries, Parcel, Posting, Span

ENCODINGS = ["exponent", "sign", "bfloat16", "float32"]


def random_entries(length, count, encoding, decades=3):
    indices = torch.tensor(sorted(random.sample(range(length), count)), dtype=torch.int64)
    values = (torch.randint(2, (count,)) * 2 - 1) * 10 ** ((torch.rand(count) - 0.5) * decades)
    return Entries(indices, quantize(values, encoding, 0.37))


def assert_same_message(first, second):
    assert first.header == second.header
    assert torch.equal(first.payload, second.payload)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_round_trip_and_identical_messages(encoding):
    random.seed(0)
    edges = [(1, 0), (1, 1), (1000, 0), (1000, 1000), (1000, 999), (2**31 + 5, 40), (2**45, 300)]
    lengths = [random.randint(1, 3000) for _ in range(60)]
    for length, count in edges + [(n, int(n * random.random() ** 3)) for n in lengths]:
        entries = random_entries(length, count, encoding, decades=random.choice([0, 3, 70]))
        if count and random.random() < 0.5:
            entries.indices[-1] = length - 1
        codecs = [Codec(length, encoding, kernels) for kernels in (torch_kernels, numba_kernels)]
        messages = [codec.encode([entries])[0] for codec in codecs]
        assert_same_message(*messages)
        assert len(messages[0].payload) == messages[0].header.payload_bytes
        for codec in codecs:
            decoded = codec.decode(messages[0])
            assert torch.equal(decoded.indices, entries.indices)
            assert torch.equal(decoded.values, entries.values)


@pytest.mark.parametrize("density", [1e-4, 1e-3, 0.008, 0.03, 0.1, 0.3, 0.5])
def test_indices_cost_little_more_than_their_entropy(density):
    length = 1_000_000
    entries = random_entries(length, int(density * length), "sign")
    header = Codec(length, "sign", numba_kernels).encode([entries])[0].header
    entropy = -length * sum(p * math.log2(p) for p in (density, 1 - density))
    assert 8 * header.index_bytes <= 1.06 * entropy


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("count", [5000, 9000, 9600, 9800, 10_000])
def test_no_density_costs_more_than_dense(encoding, count):
    entries = random_entries(10_000, count, encoding, decades=70)
    message = Codec(10_000, encoding, numba_kernels).encode([entries])[0]
    assert len(message.payload) <= 10_000 * (4 if encoding == "float32" else 2)


def test_exponent_rounds_to_the_nearest_power_of_two():
    values = torch.tensor([1.0, 1.49, 1.5, -2.9, -3.1, 0.07])
    assert quantize(values, "exponent", 0).tolist() == [1, 1, 2, -2, -4, 0.0625]


def random_parcel(seed, dtype, relative):
    generator = torch.Generator().manual_seed(seed)
    spans = []
    for length in (1, 63, 1024, 5000, 140_001):
        gradient, residual, size = torch.randn(3, length, generator=generator, dtype=dtype)
        gradient[::7] = 0
        size = size.square().float() if relative else None
        spans.append(Span(gradient * 3, residual, size, ["p"], torch.tensor([length])))
    return Parcel(spans, 3.0, torch.empty(0, dtype=torch.bool))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("threshold", [0.0, 1.0, 3.7, math.inf])
def test_kernels_agree_bit_for_bit(dtype, relative, threshold):
    parcels, chosen, histograms, other = [], [], [], random_entries(146_089, 3000, "float32")
    for kernels in (torch_kernels, numba_kernels):
        parcels.append(random_parcel(1, dtype, relative))
        chosen.append(kernels.select(parcels[-1], threshold, 1e30))
        histograms.append(kernels.score_histogram(parcels[-1]))
        postings = [Posting(chosen[-1], -1, "residual"), *[Posting(other, 0.3, "gradient")] * 2]
        kernels.absorb(parcels[-1], postings)
    assert torch.equal(*histograms)
    torch.testing.assert_close(*chosen, rtol=0, atol=0)
    for first, second in zip(parcels[0].spans, parcels[1].spans, strict=True):
        torch.testing.assert_close(first[:3], second[:3], rtol=0, atol=0)
    gradient = torch.cat([span.gradient for span in parcels[0].spans])
    assert torch.equal(gradient.nonzero()[:, 0], other.indices)
    torch.testing.assert_close(gradient[other.indices], 0.6 * other.values.to(dtype))

    spans = random_parcel(1, dtype, relative).spans
    total = torch.cat([span.residual + span.gradient * (1 / 3) for span in spans]).float()
    limit = torch.cat([span.size.sqrt() for span in parcels[0].spans]) if relative else 1
    assert torch.equal(chosen[0].indices, (total.abs() >= threshold * limit).nonzero()[:, 0])
    assert torch.equal(chosen[0].values, total[chosen[0].indices])


@pytest.mark.parametrize("kernels", [torch_kernels, numba_kernels])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1e35])
def test_select_finds_any_non_finite_value(kernels, poison):
    for span, position in [(0, 0), (3, 2500), (4, -1)]:
        parcel = random_parcel(0, torch.float32, relative=True)
        parcel.spans[span].gradient[position] = poison
        assert kernels.select(parcel, 2.0, 1e30) is None


@pytest.mark.parametrize("world_size", [3, 8])
def test_shards_partition_a_parcel_evenly(world_size):
    parcel = random_parcel(0, torch.float32, relative=False)
    entries = random_entries(parcel.length, 20_000, "float32")
    shards = Shards(parcel, world_size)
    dealt = shards.deal(entries)
    assert all(len(part.indices) == pytest.approx(20_000 / world_size, rel=0.1) for part in dealt)
    assert all(part.indices.max() < shards.length for part in dealt)
    expanded = [shards.expand(part, owner) for owner, part in enumerate(dealt)]
    indices, order = torch.cat([part.indices for part in expanded]).sort()
    assert torch.equal(indices, entries.indices)
    assert torch.equal(torch.cat([part.values for part in expanded])[order], entries.values)
