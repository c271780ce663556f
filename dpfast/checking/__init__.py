"""A split against the bare model on one input: `dpfast.check`, and the grades that the `check` command gives."""

from .verdict import Check, check

__all__ = ["Check", "check"]
