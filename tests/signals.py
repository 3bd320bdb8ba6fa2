"""Runs that end as they would on a cluster: by SIGTERM, or by SLURM's signal to requeue."""

import contextlib
import importlib
import os
import signal
import tempfile
import warnings
from pathlib import Path

import pytest


@contextlib.contextmanager
def interruptible(trainer, name, path):
    """Expect ``fit`` to get the signal of this name, if any, and to save to ``path`` after it."""
    pl = importlib.import_module(type(trainer).__module__.partition(".trainer")[0])
    if name is None:
        yield
    elif name == "SIGTERM":
        trainer.callbacks.append(pl.callbacks.OnExceptionCheckpoint(path.parent, path.stem))
        warnings.filterwarnings("ignore", ".*(called without a model|no last checkpoint)")
        with pytest.raises(pl.utilities.exceptions.SIGTERMException):
            yield
    else:
        with _under_slurm(pl, trainer, path), pytest.raises(_RequeuedError):
            yield


class _RequeuedError(Exception):
    """Stands for the end that SLURM would put to the job."""


@contextlib.contextmanager
def _under_slurm(pl, trainer, path):
    class End(pl.Callback):
        def on_train_batch_start(self, *_):
            if path.exists():
                raise _RequeuedError

    # The connector alone sees SLURM. The ranks were started as torchrun would start them.
    environment = object.__new__(
        importlib.import_module(f"{pl.__name__}.plugins.environments").SLURMEnvironment
    )
    environment.auto_requeue, environment.requeue_signal = True, signal.SIGUSR1
    trainer._accelerator_connector.cluster_environment = environment
    trainer._checkpoint_connector.hpc_save_path = lambda _: str(path)
    trainer.callbacks.insert(0, End())
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (command := Path(folder, "scontrol")).write_text("#!/bin/sh\n")
        command.chmod(0o700)
        patch.setenv("PATH", folder, prepend=os.pathsep)
        patch.setenv("SLURM_JOB_ID", "1")
        yield
