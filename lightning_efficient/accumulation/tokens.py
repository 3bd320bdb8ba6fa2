"""Counting the labels that a loss averages, whether or not the model shifts them."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

IGNORED_LABEL = -100

# Each loss function, and the position of its `target` argument.
_LOSSES: dict[Callable[..., Any], int] = {F.cross_entropy: 1, F.nll_loss: 1}
if hasattr(F, "linear_cross_entropy"):
    _LOSSES[F.linear_cross_entropy] = 2


class TokenCounter:
    """A causal model predicts no row's first label, but neither its class nor the batch says so.

    So the first step on which that matters is watched, to see which labels reach the loss.
    """

    def __init__(self) -> None:
        self._shifted: bool | None = None

    def run(self, step: Callable[[], Any], batch: Any, model: nn.Module) -> tuple[Any, int]:
        """The step's output, and the number of tokens in its loss."""
        labels = _find_labels(batch)
        counted = torch.atleast_1d(labels) != IGNORED_LABEL
        every, shifted = torch.stack([counted.sum(), counted[..., 1:].sum()]).tolist()
        if self._shifted is not None or every == shifted:
            return step(), shifted if self._shifted else every
        watcher = _LossWatcher(labels)
        with watcher:
            output = step()
        if output is not None:
            self._shifted = watcher.saw_shift(every, shifted, model)
        return output, shifted if self._shifted else every


class _LossWatcher(TorchFunctionMode):
    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self._labels = labels
        self._counts: list[Tensor] = []
        self._labels_were_cut = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LOSSES:
            target = kwargs["target"] if "target" in kwargs else args[_LOSSES[func]]
            if kwargs.get("ignore_index") not in (None, IGNORED_LABEL):
                _cannot_tell(f"the loss ignores the label {kwargs['ignore_index']}, not -100")
            if not target.is_floating_point():
                self._counts.append((target != IGNORED_LABEL).sum())
        elif func is Tensor.__getitem__ and args[0] is self._labels:
            index = args[1][-1] if isinstance(args[1], tuple) and args[1] else args[1]
            self._labels_were_cut |= isinstance(index, slice) and bool(index.start or index.stop)
        return func(*args, **kwargs)

    def saw_shift(self, every: int, shifted: int, model: nn.Module) -> bool:
        counts = [int(count) for count in self._counts]
        if not counts:
            if self._labels_were_cut or any(map(_is_causal_hugging_face, model.modules())):
                _cannot_tell("the labels may be shifted, and no torch cross-entropy shows whether")
            return False
        matches = {*counts, sum(counts)} & {every, shifted}  # a sum, for a loss taken in chunks
        if len(matches) != 1:
            _cannot_tell(
                f"the batch has {every} labels, or {shifted} if shifted, but the loss averaged "
                f"{' and '.join(map(str, counts))}"
            )
        return matches == {shifted}


def _is_causal_hugging_face(module: nn.Module) -> bool:
    names = [base.__name__ for base in type(module).__mro__]
    return "GenerationMixin" in names and not getattr(module.config, "is_encoder_decoder", False)


def _find_labels(batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        labels = batch.get("labels")
    elif isinstance(batch, list | tuple) and not hasattr(batch, "labels"):
        labels = batch[1] if len(batch) == 2 else None
    else:
        labels = getattr(batch, "labels", None)
    if not isinstance(labels, Tensor):
        _cannot_tell("the batch has no 'labels' tensor and is not a pair (inputs, labels)")
    return labels


def _cannot_tell(reason: str) -> NoReturn:
    raise ValueError(
        f"`weight='tokens'` cannot tell how many tokens the loss averages: {reason}. Pass a "
        "function instead: `weight=lambda batch: (batch['labels'] != -100).sum()`, with "
        "`batch['labels'][:, 1:]` if the loss shifts the labels."
    )
