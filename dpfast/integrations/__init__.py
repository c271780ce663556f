"""dpfast inside other libraries' training loops. Importing this imports none of them."""

from .trainer import use_in_trainer

__all__ = ["use_in_trainer"]
