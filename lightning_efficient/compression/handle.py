"""What both kinds of compression show to their user: bytes, times, and a state to save."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.context import Scaler, context_of
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.timing import Timekeeper

MIB = 2**20
NO_REPLICAS = (
    "has nothing to do without replicas: the model is sharded over all ranks, and only the traffic "
    "between replicas is compressed. To have some, give `fully_shard` a (replicate, shard) mesh."
)


@dataclass(frozen=True)
class Traffic:
    """One rank's figures for one clean step."""

    threshold: float
    density: float
    sent_bytes: int
    dense_bytes: int

    @property
    def ratio(self) -> float:
        """How many times fewer bytes were sent than by dense DDP."""
        return self.dense_bytes / max(self.sent_bytes, 1)


class CompressionHandle(ABC):
    """What ``compress_gradients`` and ``compress_updates`` return.

    Attributes:
        checkpoint_bytes: The part of ``sent_bytes`` that this object's saves have sent.
        timing: The time of the ``latest`` step and the ``mean``, beside dense DDP's.
    """

    checkpoint_bytes = 0
    timing: Timekeeper
    _peers: Peers

    @property
    def sent_bytes(self) -> int:
        """What this rank has sent, with headers, buffers, skipped steps, saves and link tests."""
        return self._peers.sent_bytes + self.timing.link_test_bytes

    @property
    @abstractmethod
    def dense_bytes(self) -> int:
        """What dense DDP would have sent from this rank; compare ``sent_bytes``."""

    @property
    @abstractmethod
    def last_step(self) -> Traffic | None:
        """The latest figures, or None before there are any."""

    @property
    @abstractmethod
    def is_shared(self) -> bool:
        """Whether all ranks hold the same state, so that one rank alone can save all of it."""

    @abstractmethod
    def residual_norm(self) -> float:
        """The Euclidean norm of this rank's residual."""

    @abstractmethod
    def watch(self, optimizers: Sequence[Optimizer]) -> None:
        """Follow these optimizers, if a framework has replaced the earlier ones."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        """Continue from a saved state, which any number of ranks may have saved."""

    @abstractmethod
    def take_over(self, earlier: Self) -> None:
        """Continue a closed run, if the weights are as it left them. Call this on all ranks."""

    @abstractmethod
    def close(self) -> None:
        """Leave the model and the optimizers as they were. The state can still be saved."""

    def summary(self) -> str:
        """The bytes of the run so far, in one line. Any rank may ask alone."""
        sent, dense = self.sent_bytes / MIB, self.dense_bytes / MIB
        ratio = self.dense_bytes / max(self.sent_bytes, 1)
        return f"{sent:,.2f} MiB sent a rank, against {dense:,.2f} MiB dense ({ratio:,.0f}x fewer)"

    def all_ranks_call(self) -> bool:
        """Whether ``state_dict`` can synchronize, when the others might not call it.

        Sharing the residuals as each run ends would spare the question, but would cost as many
        bytes as some 200 compressed steps, even if nobody saves.
        """
        return self._peers.everyone.roll_call()

    @contextmanager
    def _counting_as_save(self) -> Iterator[None]:
        before = self.sent_bytes
        yield
        self.checkpoint_bytes += self.sent_bytes - before


def find_scaler(model: nn.Module, given: Scaler | None) -> Scaler | None:
    """The user's own ``GradScaler``, or else that of Fabric or of a Trainer."""
    if given is not None and not hasattr(given, "get_scale"):
        raise TypeError(f"`scaler` must be a GradScaler or None, got {given!r}.")
    return given or torch_wrappers.stock_scaler(model)


def warn_of_idling(function: str, model: nn.Module) -> None:
    """Tell the caller of a public ``function`` that there is no other replica to send to."""
    reason = NO_REPLICAS if context_of(model).sharding else "has nothing to do in a single process."
    warnings.warn(f"`{function}` {reason}", stacklevel=3)
