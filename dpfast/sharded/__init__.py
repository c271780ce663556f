"""Outputs that stay on the devices that computed them, and look like one tensor on the output device."""

from . import protocols  # noqa: F401 - completes the class
from .geometry import Placement
from .mapping import map_shards
from .store import regrouped
from .tensor import ShardedTensor, placement, plain, settle, unwrap, wrap

__all__ = ["Placement", "ShardedTensor", "map_shards", "placement", "plain", "regrouped", "settle", "unwrap", "wrap"]
