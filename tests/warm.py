"""Work that every process of the suite would otherwise repeat. Importing this does it."""

import fcntl
import gc
import importlib
import threading
from importlib.util import find_spec

MODULES = ["lightning_efficient.trainer", "torch._dynamo", "torch.distributed.checkpoint", "pytest"]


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


gc.disable()
try:
    for name in MODULES:
        importlib.import_module(name)
    if find_spec("numba"):
        _compile_in_turn()
finally:
    gc.freeze()  # a full collection would go through half a million imported objects
    gc.enable()
