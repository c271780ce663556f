"""From each shard's output to the output of the whole batch."""

from .layout import CannotJoinError, Join, Layout
from .structure import OutputJoiner
from .tensors import SHARDED_FROM, ShardOutput, TensorJoiner

__all__ = ["SHARDED_FROM", "CannotJoinError", "Join", "Layout", "OutputJoiner", "ShardOutput", "TensorJoiner"]
