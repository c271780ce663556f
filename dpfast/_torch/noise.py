"""`constant_noise`, under the name that `checking` imports."""

from .modes import constant_noise

__all__ = ["constant_noise"]
