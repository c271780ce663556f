"""`dpfast.check`: the wrapper against the bare model on one input, and the option that would close a gap."""

from .verdict import Check, check

__all__ = ["Check", "check"]
