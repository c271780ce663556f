"""The Python state that a module's code can reach.

`walk` is the one traversal of it, and `places` copies, compares and restores what it finds. Two policies sit on top.
An `Image` finds and undoes forward's writes, for the watch, micro-batches and `check`. A `Reach` puts `Guards` on all
that the code of a `Trace` can read, for CUDA graphs, and gives a `Refusal` for what cannot be guarded.
"""

from .guards import Guards, Refusal
from .image import Image
from .reach import Reach
from .trace import Trace

__all__ = ["Guards", "Image", "Reach", "Refusal", "Trace"]
