"""How to look into each kind of Python object, without running any of its own code."""

from __future__ import annotations

import array
import collections
import enum
import functools
import io
import logging
import operator
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .guards import MISSING, Guards

MAX_MEMBERS = 4096  # of a container that is checked member by member
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_OPAQUE = (logging.Logger, io.IOBase, enum.Enum, types.CodeType)
_IMMUTABLE_TYPE = 1 << 8
_PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_form_of = operator.attrgetter("dtype", "shape", "requires_grad")


def is_opaque(cls: type) -> bool:
    """Whether only the identity of its objects counts."""
    return issubclass(cls, _OPAQUE) or (str(cls.__module__).startswith("dpfast.") and not issubclass(cls, nn.Module))


def is_mutable(cls: type) -> bool:
    """False for the classes that are written in C."""
    return not cls.__flags__ & _IMMUTABLE_TYPE


def is_array(cls: type) -> bool:
    return issubclass(cls, (bytearray, array.array)) or any(base.__name__ == "ndarray" for base in cls.__mro__)


def is_filled(cell: types.CellType) -> bool:
    return _read(cell, "cell_contents") is not MISSING


def length(value: Any) -> int:
    """The members that a check would have to read."""
    cls = type(value)
    if issubclass(cls, Tensor):
        return value.numel() if _is_plain(value) and value.is_cpu else 0
    if is_array(cls):
        return value.size if hasattr(value, "size") else len(value)
    return len(value) if issubclass(cls, (dict, *SEQUENCES)) else 0


def base_of(mapping: Mapping[Any, Any]) -> Any:
    """The built-in class whose methods show what the mapping really holds."""
    return type(mapping) if type(mapping) in (collections.OrderedDict, types.MappingProxyType) else dict


def parts(value: Any) -> list[Any]:
    """What calling it goes on to use."""
    return [getattr(value, key) for kind, keys in _PARTS.items() if issubclass(type(value), kind) for key in keys]


def fields(value: Any) -> list[str]:
    """Its slots, and the attributes that C code keeps for it, but for those that are made anew at each read."""
    if issubclass(type(value), Tensor) or is_array(type(value)):
        return []
    pairs = [(key, _read(value, key)) for key in _descriptors(type(value))]  # type: ignore[arg-type]
    return [key for key, member in pairs if type(member) in (int, float, str) or member is _read(value, key)]


def attributes(value: Any) -> dict[str, Any] | None:
    found = _read(value, "__dict__")
    return found if issubclass(type(found), dict) and found is _read(value, "__dict__") else None


def guard_tensor(guards: Guards, tensor: Tensor, name: str) -> None:
    """A graph has a GPU tensor's address, and so sees its values. Those of a CPU tensor end up in kernel arguments."""
    if _is_plain(tensor):
        guards.value(name, _form_of, tensor)
        guards.value(name, Tensor.stride, tensor)
        guards.value(f"{name}.data", Tensor.data_ptr, tensor)
        if tensor.is_complex():
            guards.value(name, Tensor.is_conj, tensor)
        if tensor.is_cpu and tensor.numel() <= MAX_MEMBERS:
            guards.value(name, Tensor.tolist, tensor)


def generator_reader(value: Any) -> Callable[[], Any] | None:
    """For a random generator of torch or NumPy: a function that gives its state."""
    if type(value) is torch.Generator:
        return lambda: value.get_state().tolist()
    return functools.partial(_numpy_state, value) if str(type(value).__module__).startswith("numpy.random") else None


def _numpy_state(generator: Any) -> str:
    source = getattr(generator, "bit_generator", generator)
    return in_full(source.get_state(legacy=False) if hasattr(source, "get_state") else getattr(source, "state", None))


def in_full(state: Any) -> str:
    """A generator's state, which holds arrays, as something that can be compared."""
    with sys.modules["numpy"].printoptions(threshold=sys.maxsize):
        return repr(state)


def array_bytes(value: Any) -> Any:
    return bytes(value) if isinstance(value, bytearray) else (getattr(value, "shape", None), value.tobytes())


def called(getter: Callable[[], Any]) -> Any:
    return getter()


def _is_plain(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or _torch.overrides_dispatch(type(tensor))) and _torch.is_strided(tensor)


@functools.lru_cache(maxsize=1024)
def _descriptors(cls: type) -> list[str]:
    descriptors = (types.MemberDescriptorType, types.GetSetDescriptorType)
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [key for key, member in members if issubclass(type(member), descriptors) and not key.endswith("__")]


def _read(value: Any, key: str) -> Any:
    try:
        return object.__getattribute__(value, key)
    except Exception:  # noqa: BLE001 - an empty slot or cell, or whatever a getter in C raises
        return MISSING
