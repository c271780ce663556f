"""How bytes get from one device to another: directly, or through pinned host memory."""

from .parcels import move, place
from .route import Route, probe

__all__ = ["Route", "move", "place", "probe"]
