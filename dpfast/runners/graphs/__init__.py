"""CUDA graphs: each lane's forward and backward are captured once for a cache key, and then replayed.

A replay is right only if Python would have done the same again, and nothing else. `pystate` checks at each call that
nothing which forward can read has changed, and `audit` does the like for tensors. Whatever is in doubt runs eagerly.
"""

from .runner import Graphs

__all__ = ["Graphs"]
