"""Runs forward once, on the user's own module and the whole batch, with each op beside its shards."""

from .call import WAYS, OnceCall, run, running
from .parts import find_parts

__all__ = ["WAYS", "OnceCall", "find_parts", "run", "running"]
