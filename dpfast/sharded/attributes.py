"""Private attributes that `__dict__` does not show.

Libraries such as fastai hand one tensor's `__dict__` to another, in either direction, and must carry off or replace
nothing that says where a tensor's values are. `__slots__` would do, but would forbid assigning to `__class__`.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

real_dict = vars(Tensor)["__dict__"]


class PrivateStateTensor(Tensor):
    """Once `_shown` is a dict, that is the instance's `__dict__`, and holds each name that the class does not have."""

    _shown: dict[str, Any] | None = None

    @property
    def __dict__(self) -> dict[str, Any]:
        return real_dict.__get__(self) if self._shown is None else self._shown

    @__dict__.setter
    def __dict__(self, attributes: dict[str, Any]) -> None:
        if self._shown is None:
            real_dict.__set__(self, attributes)
        else:
            self._shown = attributes

    def __getstate__(self) -> dict[str, Any] | None:
        return vars(self) or None  # Python's own reads the real dict

    def __getattr__(self, name: str) -> Any:
        if self._shown and name in self._shown:
            return self._shown[name]
        return super().__getattribute__(name)  # raises Python's own error, or a property's

    def __setattr__(self, name: str, value: Any) -> None:
        if self._shown is None or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            self._shown[name] = value

    def __delattr__(self, name: str) -> None:
        if self._shown and name in self._shown:
            del self._shown[name]
        else:
            super().__delattr__(name)
