"""The Python state that a module's code can read.

`trace` learns which code runs, `reach` walks to all that this code can read, and `guards` tells later whether any of
it has changed. What cannot be guarded is reported as a `Refusal`.
"""

from .guards import MISSING, Guards, Refusal
from .reach import Reach
from .trace import Trace

__all__ = ["MISSING", "Guards", "Reach", "Refusal", "Trace"]
