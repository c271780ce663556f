"""From each shard's output to the output of the whole batch."""

from .structure import Joiner
from .tensors import Result, Tensors

__all__ = ["Joiner", "Result", "Tensors"]
