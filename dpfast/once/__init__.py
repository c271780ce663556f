"""Runs forward once, on the user's own module and the whole batch, with each op beside its shards."""

from .call import WAYS, Host, OnceCall, run, running
from .parts import find_parts

__all__ = ["WAYS", "Host", "OnceCall", "find_parts", "run", "running"]
