"""The fused kernels for GPUs. See ``Kernels`` for contracts.

A program takes one tile, as 32 rows of 32 entries. A sparse vector meets a tile as a bit mask, a
word for each row, from which every entry can count its way to its value. So no float is added
atomically, and the results do not depend on the order in which programs run.

No mask combines a scalar flag with a block: Triton's interpreter gives that an integer dtype.
"""

from lightning_efficient.compression.kernels.triton_codec import decode, encode
from lightning_efficient.compression.kernels.triton_commit import commit, commit_sums
from lightning_efficient.compression.kernels.triton_select import select

__all__ = ["commit", "commit_sums", "decode", "encode", "select"]
