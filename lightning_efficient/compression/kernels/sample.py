"""A small step through every kernel of one set, whose results can be compared with another's."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_efficient.compression.gradients.exchange import decode
from lightning_efficient.compression.kernels import Code, Criterion, Kernels, torch_kernels
from lightning_efficient.compression.wire.codec import Encoding, Entries
from lightning_efficient.compression.wire.layout import TILE, BucketGroup, Layout, Member


class Case(NamedTuple):
    """All that decides which variants of the kernels a run compiles.

    ``has_unused`` decides none: it only makes more of the sample's parameters idle.
    """

    device: torch.device
    dtype: torch.dtype
    relative: bool
    encoding: Encoding
    world_size: int
    has_unused: bool
    position_dtype: torch.dtype = torch.int32


def run_sample(kernels: Kernels, case: Case) -> dict[str, Tensor]:
    """What the kernels make of parameters that allow wide loads, and of some that do not."""
    results = {}
    for odd in (0, 1):
        lengths = [TILE * case.world_size + 40 + odd, 8, TILE - 8]
        # FSDP2 may leave a parameter unused on any step, unannounced.
        drawn = random_group(case._replace(has_unused=case.has_unused or odd > 0), lengths, odd)
        for name, tensor in _step(kernels, case, *drawn).items():
            results[f"{name} ({'unaligned' if odd else 'aligned'})"] = tensor
    return results


def random_group(case: Case, lengths: list[int], seed: int) -> tuple[BucketGroup, Criterion]:
    """Parameters of these lengths on the last rank, and a criterion that most entries reach."""
    generator = torch.Generator(case.device).manual_seed(seed)
    gradient, residual, root = torch.randn(
        3, sum(lengths), generator=generator, dtype=torch.float32, device=case.device
    )
    buffer, members, start, tiles = (3 * gradient).to(case.dtype), [], 0, 0
    for index, length in enumerate(lengths):
        members.append(Member(str(index), buffer, start, length, tiles))
        start, tiles = start + length, tiles - (-length // TILE)
    layout = Layout(members, case.world_size - 1, case.world_size)
    layout.position_dtype = torch.promote_types(layout.position_dtype, case.position_dtype)
    residual = residual.to(torch.promote_types(case.dtype, torch.float32), copy=True)
    factors = [1 / 3, 3 / case.world_size + 0.1, 1 / 3, 1e30]
    used = [index != 1 for index in range(len(lengths))]
    return BucketGroup(layout, residual, root.square() if case.relative else None), Criterion(
        0.7,
        case.encoding,
        torch.tensor(factors, dtype=torch.float64, device=case.device),
        torch.tensor(used, dtype=torch.uint8, device=case.device) if case.has_unused else None,
    )


def _step(
    kernels: Kernels, case: Case, group: BucketGroup, criterion: Criterion
) -> dict[str, Tensor]:
    layout, results = group.layout, {}
    code = Code(criterion.wire_encoding(group), criterion.magnitude)

    def round_trip(name: str, kernels: Kernels, criterion: Criterion) -> Entries:
        selection = kernels.select(group, criterion, layout.length)
        words, word_bounds = kernels.encode(selection, layout, code.encoding)
        bounds, ends = selection.bounds.cpu().numpy(), word_bounds.cpu().numpy()
        sizes, counts = ends[1:] - ends[:-1], bounds[1:] - bounds[:-1]
        # The usual check would end the process on a GPU, where a fault must lead to a fallback.
        checks = [selection.squared_norm.isfinite()]
        out = decode(kernels, words, ends[:-1], sizes, counts, layout, code, checks.append)
        results[f"{name} message"] = words[: ends[-1]]
        results[f"{name} checks"] = torch.tensor(all(checks))
        results[f"{name} positions"], results[f"{name} values"] = out
        return out

    sent = round_trip("sender's", kernels, criterion)
    # What the peers would send: other choices from this rank's own shard.
    others = [criterion._replace(threshold=threshold, as_owner=True) for threshold in (0.4, 1.1)]
    peers = [round_trip("peer's", torch_kernels, each) for each in others[: layout.shards]]
    positions = [peer.positions + index * layout.shard_length for index, peer in enumerate(peers)]
    received = Entries(torch.cat(positions), torch.cat([peer.values for peer in peers]))
    kernels.commit(group, criterion, sent, received)
    if layout.shards > 1:
        own = round_trip("owner's", kernels, criterion._replace(as_owner=True))
        own.positions.add_(layout.own_shard * layout.shard_length)
        kernels.commit_sums(group, criterion, Entries(*map(torch.cat, zip(sent, own, strict=True))))
    results["gradient"], results["residual"] = torch.cat(layout.segments), group.residual
    if group.second_moment is not None:
        results["second moment"] = group.second_moment
    return results
