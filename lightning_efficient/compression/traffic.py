"""The bytes that compression sent, beside those of dense DDP."""

from dataclasses import dataclass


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


def summarize(sent_bytes: int, dense_bytes: int) -> str:
    """The bytes of a run, in one line."""
    sent, dense, ratio = sent_bytes / 2**20, dense_bytes / 2**20, dense_bytes / max(sent_bytes, 1)
    return f"{sent:,.2f} MiB sent a rank, against {dense:,.2f} MiB dense ({ratio:,.0f}x fewer)"
