"""The module's Python objects on each lane, copied for each call."""

from .replica import Original, Replica, ReplicaKeeper
from .snapshot import ModuleSnapshot, Snapshots

__all__ = ["ModuleSnapshot", "Original", "Replica", "ReplicaKeeper", "Snapshots"]
