"""Runs forward once, on the user's own module and the whole batch, with each op beside its shards."""

from .call import WAYS, OnceCall, OuterCall, run, running
from .parts import find_parts

__all__ = ["WAYS", "OnceCall", "OuterCall", "find_parts", "run", "running"]
