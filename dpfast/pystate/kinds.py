"""The kinds of object that a walk understands, and how to look into each without running any of its own code.

An object of a Python class is its attributes, its slots, and what its nearest base written in C holds. Only the bases
that are listed here are known to hide nothing.
"""

from __future__ import annotations

import _thread
import array
import collections
import contextlib
import dataclasses
import functools
import gc
import io
import logging
import operator
import struct
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .deeds import is_library, is_platform
from .guards import MISSING, Guards, is_constant

MAX_MEMBERS = 4096  # of a container that is checked member by member
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
CACHE: Any = type(functools.cache(id))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_WORD = struct.calcsize("P")
_PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
# These show what they hold only to the cycle collector.
_VIEWS: tuple[type, ...] = (types.MappingProxyType, operator.itemgetter, CACHE)
_VIEWS += (type({}.keys()), type({}.values()), type({}.items()))
# By name, since many have none to import. Each is a constant, or is opened by the walk, or changes only in methods
# that the trace refuses.
_NAMES = (
    "int float complex str bytes range ellipsis NotImplementedType code cell BaseException Pattern Struct date time "
    "timedelta timezone member_descriptor getset_descriptor wrapper_descriptor method_descriptor _tuplegetter "
    "classmethod_descriptor builtin_function_or_method GenericAlias UnionType Union TypeVar Generic _abc_data "
    "dict list tuple set frozenset deque bytearray array SimpleNamespace ReferenceType weakref ContextVar _local "
    "_lru_list_elem lock RLock Random number bool bool_ character datetime64 dtype ufunc _ArrayFunctionDispatcher "
    "TensorBase device layout memory_format qscheme finfo iinfo Stream Event"
)
_UNDERSTOOD = frozenset(_NAMES.split()).union(cls.__name__ for cls in (*_PARTS, *_VIEWS))
_BOUND = ("ScriptFunction", "ProcessGroup")
_OPAQUE = ("dpfast.", "triton.", "torch._ops")
_form_of = operator.attrgetter("dtype", "shape", "requires_grad")


class Layout(NamedTuple):
    """What all objects of a class have."""

    is_understood: bool
    is_array: bool
    descriptors: list[str]  # its slots, and the attributes that C code keeps for it


def layout(cls: type) -> Layout:
    native = cls
    while not _is_native(native):
        native = native.__base__  # type: ignore[assignment]
    # A Python class may share the name of one that is listed, so only those written in C count.
    names = {base.__name__ for base in cls.__mro__ if is_platform(base.__module__) and _is_native(base)}
    is_array = "ndarray" in names or issubclass(cls, (bytearray, array.array))
    is_listed = not _UNDERSTOOD.isdisjoint(names) and is_platform(native.__module__)
    is_number = "_SimpleCData" in names and cls._type_ not in "zZPO"  # type: ignore[attr-defined]
    # pybind11 gives all its classes one base. Its enums have `__entries`.
    is_bound = "__entries" in vars(cls) or (is_library(cls.__module__) and cls.__name__ in _BOUND)
    kinds = (types.MemberDescriptorType, types.GetSetDescriptorType)
    members = () if is_array or issubclass(cls, Tensor) else (item for b in cls.__mro__ for item in vars(b).items())
    descriptors = [key for key, member in members if issubclass(type(member), kinds) and not key.endswith("__")]
    is_understood = native is object or is_listed or is_array or is_number or is_bound
    return Layout(is_understood and not _hides_members(cls), is_array, descriptors)


def is_opaque(cls: type) -> bool:
    """Whether only the identity of its objects counts."""
    return cls is dataclasses.Field or (str(cls.__module__).startswith(_OPAQUE) and not issubclass(cls, nn.Module))


def is_numpys_function(value: Any) -> bool:
    """Compiled by Cython. Those that draw numbers show in their generator's state."""
    return type(value).__name__ == "cython_function_or_method" and is_library(value.__module__)


def is_mutable(cls: type) -> bool:
    """False for the classes that are written in C."""
    return not cls.__flags__ & _IMMUTABLE_TYPE


def is_sink(value: Any) -> bool:
    """Whether it is a file that nothing can be read from. The trace sees a write."""
    return issubclass(type(value), io.IOBase) and (read(value, "closed") is True or not value.readable())


def is_filled(cell: types.CellType) -> bool:
    return read(cell, "cell_contents") is not MISSING


def length(value: Any, is_array: bool) -> int:
    """The members that a check would have to read."""
    cls = type(value)
    if issubclass(cls, Tensor):
        return value.numel() if _is_plain(value) and value.is_cpu else 0
    if is_array:
        return value.size if hasattr(value, "size") else len(value)
    return next((base.__len__(value) for base in (dict, *SEQUENCES) if issubclass(cls, base)), 0)


def base_of(mapping: Mapping[Any, Any]) -> Any:
    """The built-in class whose methods show what the mapping really holds."""
    if type(mapping) is types.MappingProxyType:
        return types.MappingProxyType
    return collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict


def parts(value: Any) -> list[Any]:
    """What using it goes on to use."""
    cls = type(value)
    if issubclass(cls, _VIEWS):
        return [part for part in gc.get_referents(value) if part is not cls]
    if issubclass(cls, types.BuiltinMethodType):
        return [value.__self__] if value.__module__ is None else []  # the others belong to no object
    return [getattr(value, key) for kind, keys in _PARTS.items() if issubclass(cls, kind) for key in keys]


def fields(value: Any, descriptors: list[str]) -> list[str]:
    """Those that are not made anew at each read."""
    pairs = [(key, read(value, key)) for key in descriptors]
    return [key for key, member in pairs if type(member) in (int, float, str) or member is read(value, key)]


def attributes(value: Any) -> dict[str, Any] | None:
    """Of a `threading.local`, those that this thread sees."""
    if issubclass(type(value), _thread._local):
        return _thread._local.__getattribute__(value, "__dict__")
    found = read(value, "__dict__")
    return found if issubclass(type(found), dict) and found is read(value, "__dict__") else None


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


def guard_settings(guards: Guards, getters: Iterable[Callable[[], Any]] = ()) -> None:
    """Those that choose among kernels, and those that `getters` give."""
    for name, getter in _torch.backend_flags().items():
        guards.value(f"torch's setting {name}", called, getter)
    for getter in getters:
        with contextlib.suppress(TypeError, RuntimeError):  # one that takes arguments tells of those
            if is_constant(getter()):
                guards.value(f"the result of torch's {getter.__name__}()", called, getter)


def levels(logger: logging.Logger) -> tuple[int, bool, int]:
    """All that decides whether it logs. The trace sees it do so."""
    return logger.getEffectiveLevel(), logger.disabled, logger.manager.disable


def generator_reader(value: Any) -> Callable[[], Any] | None:
    """For a random generator of torch or NumPy: a function that gives its state."""
    if issubclass(type(value), torch.Generator):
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
    if isinstance(value, (bytearray, array.array)):
        return bytes(value)
    return value.shape, value.dtype, value.tobytes()


def holds_objects(value: Any) -> bool:
    """Of an array: whether its bytes are addresses."""
    return bool(getattr(getattr(value, "dtype", None), "hasobject", False))


def called(getter: Callable[[], Any]) -> Any:
    return getter()


def read(value: Any, key: str) -> Any:
    try:
        return object.__getattribute__(value, key)
    except Exception:  # noqa: BLE001 - an empty slot or cell, or whatever a getter in C raises
        return MISSING


def _is_plain(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or _torch.overrides_dispatch(type(tensor))) and _torch.is_strided(tensor)


def _is_native(cls: type) -> bool:
    """Whether C code makes its objects, or they are larger than their slots explain."""
    base, members = cls.__base__, vars(cls)
    if base is None or cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return True
    if type(new := members.get("__new__")) is types.BuiltinFunctionType and new.__self__ is cls:
        return True
    words = sum(type(member) is types.MemberDescriptorType for member in members.values())
    words += (cls.__dictoffset__ != base.__dictoffset__) + (cls.__weakrefoffset__ != base.__weakrefoffset__)
    return cls.__basicsize__ > base.__basicsize__ + words * _WORD


def _hides_members(cls: Any) -> bool:
    """A sequence that changes is checked by iterating over it, which must show all that it holds."""
    bases: list[Any] = [base for base in (list, set, collections.deque) if issubclass(cls, base)]
    return any(cls.__iter__ is not base.__iter__ or cls.__len__ is not base.__len__ for base in bases)
