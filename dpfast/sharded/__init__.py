"""Outputs that stay on the devices that computed them, and look like one tensor on the output device."""

from .tensor import ShardedTensor, placement, plain, unwrap, wrap  # isort: skip - first, as the others build on it
from . import rules  # noqa: F401 - fills the table
from .geometry import Placement
from .mapping import map_shards

__all__ = ["Placement", "ShardedTensor", "map_shards", "placement", "plain", "unwrap", "wrap"]
