import os

import torch

# Triton reads this when it is imported, which Lightning may cause.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
