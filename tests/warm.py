"""Importing this prepares a worker, or the server that forks its ranks, to run tests quickly."""

import contextlib
import dataclasses
import fcntl
import gc
import importlib
import inspect
import os
import threading
from importlib.util import find_spec

MODULES = [
    "lightning_efficient.trainer",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor.experimental",
    "pytest",
    "jsonargparse",  # each Trainer looks for it
]


def _compile_in_turn():
    """Ranks meet a kernel together. Taking turns, one compiles it and the others load that."""
    from numba.core import event, registry

    class Turn(event.Listener, threading.local):
        depth = 0

        def on_start(self, _):
            if not self.depth:
                self.file = open(__file__)  # noqa: SIM115 (closed by on_end)
                fcntl.flock(self.file, fcntl.LOCK_EX)
            self.depth += 1

        def on_end(self, _):
            self.depth -= 1
            if not self.depth:
                self.file.close()

    event.register("numba:compiler_lock", Turn())
    registry.cpu_target.target_context.refresh()  # else each process does, on its first kernel


def _hasten_tritons_interpreter():
    """It spends nearly half its time on two things that have no effect."""
    from triton.language.core import is_builtin
    from triton.runtime import interpreter

    # It works out whether each sum overflows, and looks at the answer only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # For each call inside a kernel, it searches the language for functions that it has replaced.
    replace_builtins, builtins = interpreter._patch_builtin, {}

    def replace_once(owner, *arguments):
        if owner not in builtins:
            builtins[owner] = [name for name, _ in inspect.getmembers(owner, is_builtin)]
        if any(is_builtin(getattr(owner, name)) for name in builtins[owner][:1]):
            replace_builtins(owner, *arguments)

    interpreter._patch_builtin = replace_once


# Under this policy, which children inherit, a thread that wakes does not interrupt a running one.
# With more ranks than cores, that halves the CPU time of gloo's collectives.
with contextlib.suppress(AttributeError, OSError):  # it is Linux's, and a sandbox may refuse
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

gc.disable()
try:
    for name in MODULES:
        if find_spec(name):
            importlib.import_module(name)
    if find_spec("numba"):
        _compile_in_turn()
    if find_spec("triton") and os.environ.get("TRITON_INTERPRET") == "1":
        _hasten_tritons_interpreter()
finally:
    gc.freeze()  # a full collection would go through half a million imported objects
    gc.enable()
