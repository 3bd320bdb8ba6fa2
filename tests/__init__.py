import os

import torch

# Many container images set this, and each of the suite's processes would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Triton reads this when it is imported, which Lightning may cause.
# Unlike `is_available`, counting leaves CUDA usable in the ranks that are forked afterwards.
if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")
