"""How a step of compression ends: cleanly, or with an overflow on some rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.exchange import Exchange


class CleanStep(NamedTuple):
    """What a clean step sent. A threshold of 0 held nothing back."""

    threshold: float = 0.0
    density: float = 1.0


class Overflow(NamedTuple):
    """A step that was not finite on some rank, and the compressed parameters at fault."""

    parameters: Sequence[str] = ()


def abandon(exchanges: Sequence[Exchange], peers: Peers) -> Overflow:
    """Make the gradients NaN, and find those that were not finite. Call it on all ranks."""
    finite = {name: flag for each in exchanges for name, flag in each.abandon().items()}
    if not finite:
        return Overflow()
    in_shard = peers.any((~torch.stack([*finite.values()])).tolist()).tolist()
    at_fault = peers.replica.table(in_shard).max(axis=0)
    return Overflow([name for name, flag in zip(finite, at_fault, strict=True) if flag])
