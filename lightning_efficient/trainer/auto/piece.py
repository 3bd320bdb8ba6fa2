"""What the automatic pieces share.

A piece changes nothing in a step that does not need it, and it looks before it acts: at the
set-up, or at a rehearsal. So whatever it raises there leaves a run that can go on without it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_efficient.trainer.namespaces import Callback, rank_zero_info


class OptionalPiece(Callback):
    """Takes a refusal for the end of its own part in a run, and not for the end of the run."""

    _is_optional = True
    _purpose: ClassVar[str]
    _replaced_by: ClassVar[type]
    _is_aside = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Give each ``fit`` a new try."""
        self._is_aside, self._lines = False, set[str]()
        with self._unless_refused():
            for other in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(other, self._replaced_by) and not other._is_optional:  # type: ignore[attr-defined]
                    raise ValueError(f"Your {type(other).__name__} takes its place.")
            self._set_up(trainer, pl_module, stage)

    def _set_up(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        """A fault of the user's own step shows again at once, when the Trainer runs it."""
        try:
            yield
        except torch.AcceleratorError:  # all that follows would fail too, and hide the cause
            raise
        except Exception as error:
            self._is_aside = True
            self._say_error(error)

    def _say_error(self, error: Exception, what: str = "") -> None:
        is_worded = isinstance(error, ValueError | RuntimeError)
        self._say(str(error) if is_worded else f"{type(error).__name__}: {error}", what)

    def _say(self, reason: str, what: str = "") -> None:
        """Only the cause: the rest of an error's message is for those who asked for the piece."""
        cause = re.split(r"(?<=\.)\s|\n", reason.strip(), maxsplit=1)[0]
        if (line := f"auto_callbacks: no {what or self._purpose}. {cause}") not in self._lines:
            self._lines.add(line)
            rank_zero_info(line)
