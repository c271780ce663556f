"""The way of a weight: out to the lanes if it is stale, and its gradient back."""

from .residence import LaneWeights, Weights

__all__ = ["LaneWeights", "Weights"]
