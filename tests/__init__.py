import os
import sys

import torch

# Each Trainer imports mpi4py if it is installed, and fails if the machine has no MPI library.
sys.modules.setdefault("mpi4py", None)

# Many container images set this, and each of the suite's processes would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Triton reads this when it is imported, which Lightning may cause.
# Unlike `is_available`, counting leaves CUDA usable in the ranks that are forked afterwards.
if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")
