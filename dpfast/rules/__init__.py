"""One question about an ATen op: if this operand has rows on this axis, where do the other operands and the results?

An op without a rule is taken to mix rows, so a gap in the table costs speed, and never a wrong value.
"""

from . import axiswise, elementwise, indexing, layers, losses, products, sequences, views  # noqa: F401
from .arguments import bind, hidden_writes, name_of, operands, written
from .layout import Cut, Layout, Pool
from .table import find

__all__ = ["Cut", "Layout", "Pool", "bind", "find", "hidden_writes", "name_of", "operands", "written"]
