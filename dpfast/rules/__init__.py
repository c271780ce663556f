"""One question about an ATen op: if this operand has rows on this axis, where do the other operands and the results?

The watch, running once and `ShardedTensor` all ask this table. An op without a rule is taken to mix rows, so a gap in
it costs speed, and never a wrong value.
"""

from . import axiswise, indexing, layers, products, views  # noqa: F401
from .layout import Cut, Layout, MixesRows, Pool, counts_up, require
from .table import bind, filled, find, hidden_writes, is_elementwise, is_random, name_of, operands, written

__all__ = [
    "Cut",
    "Layout",
    "MixesRows",
    "Pool",
    "bind",
    "counts_up",
    "filled",
    "find",
    "hidden_writes",
    "is_elementwise",
    "is_random",
    "name_of",
    "operands",
    "require",
    "written",
]
