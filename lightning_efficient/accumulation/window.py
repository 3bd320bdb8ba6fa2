"""The arithmetic of one window, whose length and total weight are known only at its end."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Window:
    """Keeps one invariant: ``.grad`` is the sum of weight x gradient, over ``divisor``.

    The divisor is a guess at the total weight until the last micro-batch makes it exact. A good
    guess keeps every backward pass at the size of a true mean, which fp16 needs.
    """

    micro_batches: int = 0
    weight: float = 0.0
    divisor: float = 0.0
    losses: list[tuple[Tensor, float]] = field(default_factory=list)  # each with its weight
    is_shared: bool = False  # every rank holds the ranks' mean, which averaging again would round

    def add(self, loss: Tensor, weight: float) -> None:
        self.micro_batches += 1
        self.weight += weight
        self.is_shared = False
        if weight:  # the loss of nothing is NaN
            self.losses.append((loss, weight))

    def guess_divisor(self, weight: float, length: int) -> float:
        """Change the guess, which costs a pass over the gradients, only if it is far too low."""
        guess = weight * length
        return guess if guess > 2 * self.divisor else self.divisor

    def set_divisor(self, divisor: float) -> float:
        """Return the factor for the gradients so far. Zero, for no weight yet, changes nothing."""
        previous, self.divisor = self.divisor, divisor or self.divisor
        return previous / self.divisor if previous else 1.0

    def loss_sum(self) -> float:
        return sum(float(loss) * weight for loss, weight in self.losses)

    def set_totals(self, weight: float, loss_sum: float) -> None:
        self.weight = weight
        mean = torch.tensor(loss_sum / (weight or 1), dtype=torch.float64, device="cpu")
        self.losses = [(mean, weight)] if weight else []
