"""How bytes get from one device to another: directly, or through pinned host memory."""

from .coalesce import move, place
from .issue import issue
from .route import Route, probe

__all__ = ["Route", "issue", "move", "place", "probe"]
