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


class Meter:
    """Splits a peers's growing count of bytes into steps.

    Attributes:
        dense_bytes: What dense DDP would have sent so far.
        last_step: Of the latest clean step, with all that was sent between it and the one before.
    """

    def __init__(self) -> None:
        self.dense_bytes = self._reported = self._at_begin = self._dense_at_end = 0
        self.last_step: Traffic | None = None

    def begin(self, sent_bytes: int) -> None:
        """Note the count as a step's exchange begins."""
        self._at_begin = sent_bytes

    def end(self, sent_bytes: int, dense_bytes: int, outcome: tuple[float, float] | None) -> None:
        """``outcome`` is the threshold and the density, or None after an overflow."""
        self.dense_bytes += dense_bytes
        if outcome is None:
            self._reported += sent_bytes - self._at_begin
        else:
            dense = self.dense_bytes - self._dense_at_end
            self.last_step = Traffic(*outcome, sent_bytes - self._reported, dense)
            self._reported = sent_bytes
        self._dense_at_end = self.dense_bytes


def summarize(sent_bytes: int, dense_bytes: int) -> str:
    """The bytes of a run, in one line."""
    sent, dense, ratio = sent_bytes / 2**20, dense_bytes / 2**20, dense_bytes / max(sent_bytes, 1)
    return f"{sent:,.2f} MiB sent a rank, against {dense:,.2f} MiB dense ({ratio:,.0f}x fewer)"
