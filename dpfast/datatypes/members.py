"""An object's members, and a copy of it with others in their place, for any class."""

from __future__ import annotations

import copy
import inspect
import weakref
from typing import Any

_slots_by_class: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


def attributes_of(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", {})
    if not hasattr(type(value), "__slots__"):
        return found
    return {**found, **{name: getattr(value, name) for name in _slots(value.__class__) if hasattr(value, name)}}


def _slots(cls: type) -> list[str]:
    if cls not in _slots_by_class:
        _slots_by_class[cls] = [name for name, _ in inspect.getmembers(cls, inspect.ismemberdescriptor)]
    return _slots_by_class[cls]


def mapping_like(template: Any, keys: list[Any], values: list[Any]) -> Any:
    if type(template) is dict:
        return dict(zip(keys, values, strict=True))
    mapping = copy.copy(template)
    attributes = getattr(mapping, "__dict__", {})
    if getattr(template, "__dict__", None) is template:  # the attribute-dict idiom, which `copy` undoes
        mapping.__dict__ = mapping
    mapping.clear()
    for key, value in zip(keys, values, strict=True):
        if key in attributes and attributes[key] is template.get(key):
            attributes[key] = value
        mapping[key] = value
    return mapping


def object_like(template: Any, names: list[str], values: list[Any]) -> Any:
    instance = copy.copy(template)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)  # it may be frozen
    return instance
