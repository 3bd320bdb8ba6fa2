"""Running the project's commands as a user would, with a timeout that ends their ranks too."""

import contextlib
import io
import os
import runpy
import signal
import subprocess
import sys
import warnings
from pathlib import Path

from tests.ranks import Ranks, free_port

ROOT = Path(__file__).parent.parent
STARTUP = ROOT / "tests" / "startup"


def python(*arguments, cwd, path=ROOT, timeout=240):
    """Return what the command printed, or fail with it."""
    paths = f"{path}{os.pathsep}{STARTUP}"
    settings = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "MASTER_PORT": str(free_port())}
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


def on_new_ranks(world_size, module, *arguments, cwd):
    """What rank 0 prints under ``torchrun -m``, at a tenth of the cost: the imports are done."""
    with contextlib.closing(Ranks(world_size, backend=None)) as ranks:
        return ranks.run(_run_module, module, [*map(str, arguments)], cwd, timeout=240)[0]


def _run_module(module, arguments, cwd):
    os.chdir(cwd)
    sys.argv[1:] = arguments
    warnings.simplefilter("default")  # as for a command
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    return output.getvalue()
