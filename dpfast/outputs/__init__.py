"""From each shard's output to the output of the whole batch."""

from .structure import OutputJoiner
from .tensors import CannotJoinError, Join, Layout, ShardOutput, TensorJoiner

__all__ = ["CannotJoinError", "Join", "Layout", "OutputJoiner", "ShardOutput", "TensorJoiner"]
