"""Adam's averages, adjusted for gradients that have already waited in a residual."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

Momentum = Literal["auto", "keep"]

# Exact types: a subclass may use `betas` in some other way.
_KNOWN_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW)

# The shortest memory that Adam's second moment may have, as a share of the wait between arrivals.
_LEAST_MEMORY = 0.25


def compressed_betas(beta1: float, beta2: float, density: float) -> tuple[float, float]:
    """The betas to use when each entry arrives about once in ``1 / density`` steps.

    Momentum delays a gradient by ``beta1 / (1 - beta1)`` steps. The wait in the residual counts
    toward that delay, or the two add up and training suffers. A second moment that forgets an entry
    long before its next arrival would normalise every arrival to the same, too small, step.
    """
    wait = (1 - density) / max(density, 1e-4)
    delay = max(beta1 / (1 - beta1) - wait, 0.0)
    return delay / (1 + delay), max(beta2, 1 - 1 / (1 + _LEAST_MEMORY * wait))


class BetaOverride:
    """Swaps the betas only while the optimizer updates weights.

    Schedulers, loggers and checkpoints run outside that moment, so they see the user's values.
    """

    def __init__(self, density: Callable[[], float]) -> None:
        self.has_adjusted = False
        self._density = density
        self._originals: list[tuple[dict[str, Any], Any]] = []
        self._handles: dict[Optimizer, list[RemovableHandle]] = {}

    def watch(self, optimizer: Optimizer) -> None:
        if type(optimizer) in _KNOWN_OPTIMIZERS and optimizer not in self._handles:
            self._handles[optimizer] = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(lambda *_: self._restore()),
            ]

    def remove(self) -> None:
        self._restore()
        while self._handles:
            for handle in self._handles.popitem()[1]:
                handle.remove()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._swap(optimizer)
            return None

        # Lightning runs the whole training step in this closure.
        def closure_then_swap() -> Any:
            result = closure()
            self._swap(optimizer)
            return result

        return args[:1], {**kwargs, "closure": closure_then_swap}

    def _swap(self, optimizer: Optimizer) -> None:
        self._restore()  # in case the previous step raised
        density = self._density()
        for group in optimizer.param_groups if density < 1 else ():
            self.has_adjusted = True
            originals = group["betas"]
            self._originals.append((group, originals))
            adjusted = compressed_betas(float(originals[0]), float(originals[1]), density)
            group["betas"] = tuple(
                torch.full_like(old, new) if isinstance(old, Tensor) else new
                for old, new in zip(originals, adjusted, strict=True)
            )

    def _restore(self) -> None:
        for group, betas in self._originals:
            group["betas"] = betas
        self._originals.clear()
