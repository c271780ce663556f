"""Running one job on each lane: on lasting threads, in the caller's modes."""

from .barrier import LaneBarrier
from .modes import Modes
from .parallel_apply import FREE_THREADED, Failure, Job, LaneThreads, shared_pool, turn_groups

__all__ = ["FREE_THREADED", "Failure", "Job", "LaneBarrier", "LaneThreads", "Modes", "shared_pool", "turn_groups"]
