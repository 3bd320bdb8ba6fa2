"""Finding the threshold that a given fraction of the entries would reach, from a sample."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.kernels import INTO_RESIDUAL, Criterion
from lightning_efficient.compression.kernels.torch_kernels import exact_root, next_second_moment
from lightning_efficient.compression.wire.layout import (
    LENGTH,
    OFFSET,
    PARAMETER,
    TILE,
    BucketGroup,
    enumerate_runs,
    to_device,
)

_SAMPLED_HITS = 4000  # which puts the density within about 2%
_LARGEST_SAMPLE = 1 << 22


def calibrate(
    groups: Sequence[tuple[BucketGroup, Criterion]],
    density: float,
    step: int,
    peers: Peers,
) -> float:
    """The geometric mean of the replicas' own thresholds, or infinity if all have only zeros.

    The ranks of a replica pool their samples.
    """
    entries = int(peers.replica.table([sum(group.layout.length for group, _ in groups)]).sum())
    scores = torch.cat(sample_scores(groups, density, step, peers, entries))
    scores = peers.replica.concatenate(scores)[0]
    own = threshold_for_density(scores, density).repeat(peers.size)
    return typical_threshold(peers.swap_rows(own).cpu().numpy().tolist())


def typical_threshold(thresholds: Iterable[float]) -> float:
    """The geometric mean of those that are finite and above zero, or infinity if none is."""
    logarithms = [math.log(each) for each in thresholds if 0 < each < math.inf]
    return math.exp(math.fsum(logarithms) / len(logarithms)) if logarithms else math.inf


def sample_scores(
    groups: Sequence[tuple[BucketGroup, Criterion]],
    density: float,
    step: int,
    peers: Peers,
    entries: int | None = None,
) -> list[Tensor]:
    """From each group, an even sample of the thresholds that its entries would just reach.

    Samples that are to be pooled must be equally dense, so give the ``entries`` of the whole pool.
    """
    entries = entries or sum(group.layout.length for group, _ in groups)
    if groups[0][1].as_owner:
        entries //= peers.size
    stride = int(max(entries * density / _SAMPLED_HITS, entries / _LARGEST_SAMPLE)) | 1
    return [_scores(*each, stride, step).to(peers.device) for each in groups]


def calibration_bytes(entries: int, density: float) -> int:
    """The most that ``calibrate`` allocates for its sample, which an odd stride can double."""
    sample = min(entries, 2 * _SAMPLED_HITS / density, 2 * _LARGEST_SAMPLE)
    return int(24 * sample)


def threshold_for_density(scores: Tensor, density: float) -> Tensor:
    """The highest threshold that this fraction of the scores reach, or all above zero; else 0.

    Scores are counted by the upper 16 bits of their float32 form, which sort as they do.
    """
    histogram = torch.bincount(scores.view(torch.int32) >> 16, minlength=1 << 15)
    reaching = histogram[1:].flip(0).cumsum(0).flip(0)
    wanted = reaching[0].clamp(max=math.ceil(density * len(scores))).clamp(min=1)
    return ((reaching >= wanted).sum().int() << 16).view(torch.float32)


def _scores(group: BucketGroup, criterion: Criterion, stride: int, step: int) -> Tensor:
    """The buckets do not affect which entries are sampled."""
    layout, selected = group.layout, group.layout.selected_tiles(criterion.as_owner)
    tiles, first = (
        layout.host_tiles[selected],
        (step - layout.tile_numbers[selected] * TILE) % stride,
    )
    tile, index = enumerate_runs((tiles[:, LENGTH] - first + stride - 1) // stride)
    offsets = (tiles[:, OFFSET] + first)[tile] + index * stride
    sample = to_device(offsets, layout.device)

    gradient = group.residual.new_zeros(len(offsets))
    starts = np.cumsum([0, *map(len, layout.segments)])
    cuts = pairwise(() if criterion.as_owner else offsets.searchsorted(starts).tolist())
    for segment, start, (a, b) in zip(layout.segments, starts.tolist(), cuts, strict=False):
        gradient[a:b] = segment[sample[a:b] - start]
    gradient *= criterion.factors[INTO_RESIDUAL].to(gradient.dtype)
    scores = (group.residual[sample] + gradient).float()
    if group.second_moment is not None:
        scores /= exact_root(next_second_moment(group.second_moment[sample], gradient))
    if criterion.used is not None:
        scores = scores[criterion.used[to_device(tiles[tile, PARAMETER], layout.device)] > 0]
    return scores.nan_to_num_(0, 0, 0).abs_()
