"""What is built against the installed torch: lanes that repeat the first one's ops, and pack gradients, in C++."""

from . import binary
from .tape import Ending, Seat, Tape

__all__ = ["Ending", "Seat", "Tape", "binary"]
