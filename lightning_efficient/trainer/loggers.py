"""Giving text to each kind of logger, for which Lightning has no common method."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import fsspec
from lightning.pytorch import loggers

from lightning_efficient.trainer.namespaces import is_instance

_LOG = logging.getLogger(__name__)


def log_text(logger: loggers.Logger, tag: str, text: str, step: int) -> bool:
    """Log preformatted text, and return whether this logger has a place for it.

    ``log_hyperparams`` is none: a logger may replace the user's with each call.
    """
    name = f"{tag.replace('/', '_')}.txt"
    if is_instance(logger, loggers.TensorBoardLogger):
        code_block = "\n".join(f"    {line}" for line in text.splitlines())
        logger.experiment.add_text(tag, code_block, step)
    elif is_instance(logger, loggers.WandbLogger):
        logger.log_text(tag, ["text"], [[text]], step=step)
    elif is_instance(logger, loggers.MLFlowLogger):
        logger.experiment.log_text(logger.run_id, text, name)
    elif folder := getattr(logger, "log_dir", None):
        with fsspec.open(f"{folder}/{name}", "w", encoding="utf-8") as file:
            print(text, file=file)
    else:
        return False
    return True


@contextmanager
def tolerating(logger: loggers.Logger, tag: str) -> Iterator[None]:
    """A logger that is closed or cut off must not end the run, least of all on one rank alone."""
    try:
        yield
    except Exception as error:
        _LOG.warning("%s did not take %s: %r", type(logger).__name__, tag, error)
