"""Shallow copies of the user's objects, which own nothing.

A copy shares its original's files, hooks and handles. So its class's `__del__` must not run when it is freed: that of
fastai's U-Net, for one, would remove the hooks of the user's own model.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_HEAP_TYPE = 1 << 9


def disarmed(value: T) -> T:
    """Python finalizes an object at most once. So this one is finalized now, as one of a class that does nothing."""
    cls = type(value)
    if hasattr(cls, "__del__"):
        built_in = next(base for base in cls.__mro__ if not base.__flags__ & _HEAP_TYPE)
        with contextlib.suppress(TypeError):  # an object with slots cannot change its class
            try:
                object.__setattr__(value, "__class__", _harmless(built_in))
                ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(value))
            finally:
                object.__setattr__(value, "__class__", cls)
    return value


def copied(value: T, make: Callable[[T], T] = copy.copy) -> T:
    own = make(value)
    return own if own is value else disarmed(own)


@functools.cache
def _harmless(base: type) -> type:
    return type("Harmless", (base,), {"__del__": lambda _: None})
