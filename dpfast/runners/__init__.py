"""The ways to run the method in a lane. A call chooses one, and nothing else asks which."""

from .choice import Runners
from .eager import EagerRunner, Task

__all__ = ["EagerRunner", "Runners", "Task"]
