"""From each shard's output to the output of the whole batch."""

from .lineage import JoinedOutput, ancestors, linked
from .structure import OutputJoiner
from .tensors import CannotJoinError, Join, OutputLayout, ShardOutput, TensorJoiner

__all__ = [
    "CannotJoinError", "Join", "JoinedOutput", "OutputJoiner", "OutputLayout", "ShardOutput", "TensorJoiner",
    "ancestors", "linked",
]  # fmt: skip
