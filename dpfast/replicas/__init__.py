"""The module on each lane: weights that stay there, copies made for each call, and gradients on their way back."""

from .layout import Layout
from .replica import Lease, Replica
from .weights import LaneWeights, Weights, keep_buffers

__all__ = ["LaneWeights", "Layout", "Lease", "Replica", "Weights", "keep_buffers"]
