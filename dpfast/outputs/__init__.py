"""From each shard's output to the output of the whole batch."""

from .structure import OutputJoiner
from .tensors import CannotJoinError, Join, OutputLayout, ShardOutput, TensorJoiner

__all__ = ["CannotJoinError", "Join", "OutputJoiner", "OutputLayout", "ShardOutput", "TensorJoiner"]
