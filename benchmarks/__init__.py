"""Side-by-side benchmarks. Run one with ``python -m benchmarks.NAME``."""

import sys

# Each Trainer imports mpi4py if it is installed, and fails if the machine has no MPI library.
sys.modules.setdefault("mpi4py", None)
