"""Followers: the first lane runs the model's Python, and the others repeat its ops from C++, without the GIL."""

from . import binary
from .tape import Ending, Tape

__all__ = ["Ending", "Tape", "binary"]
