"""Fused operations on the memory of one device. Only this package knows which backend runs them.

What holds for every operation here:

- All the tensors of a call are on one device, but for the sources of `refresh`. The work goes on that device's current
  stream, whichever device is current, and never blocks the host. CPU tensors always use the torch backend.
- Autograd does not see the writes, and no version counter moves. `take_rows` and `place_rows` are differentiable.
- `overlap=True` keeps the kernel to about 32 blocks, which leaves the rest of the GPU to the model.
"""

from .backends import backend, choice, describe, extension_for, hashes_quickly, use
from .ops import copy, fingerprint, pack, place_rows, refresh, sum_into, take_rows, unpack

__all__ = [
    "backend",
    "choice",
    "copy",
    "describe",
    "extension_for",
    "fingerprint",
    "hashes_quickly",
    "pack",
    "place_rows",
    "refresh",
    "sum_into",
    "take_rows",
    "unpack",
    "use",
]
