"""Running the project's commands as a user would, with a timeout that ends their ranks too."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.ranks import free_port

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd, path=ROOT, timeout=240):
    """Return what the command printed, or fail with it."""
    settings = {"PYTHONPATH": str(path), "OMP_NUM_THREADS": "1", "MASTER_PORT": str(free_port())}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    return output
