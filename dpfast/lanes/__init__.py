"""Running one job on each lane: on lasting threads, in the caller's modes."""

from .meeting import Meeting
from .modes import Modes
from .schedule import Failure, Job, Schedule, turn_groups

__all__ = ["Failure", "Job", "Meeting", "Modes", "Schedule", "turn_groups"]
