"""The code written in C that a replay may rely on.

No walk can see into such code, so only what is listed here passes: the functions whose calls may be skipped, and the
classes whose objects hide no state.
"""

from __future__ import annotations

import dataclasses
import logging
import struct
import sys
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .guards import Refusal
from .walk import PARTS, VIEWS, ObjectKind, is_mutable

_LIBRARIES = frozenset({"torch", "numpy", "triton", "dpfast"})
_PLATFORM = _LIBRARIES | sys.stdlib_module_names | {"pybind11_builtins"}


class Effect(NamedTuple):
    """What a call does, as a predicate of "it", and what the user can do about that."""

    what: str
    fix: str

    def refusal(self, name: str) -> Refusal:
        return Refusal(f"it {self.what} with {name}(), which a replay would not do again", self.fix, self.what)


_DRAWS = Effect("draws random numbers on the CPU", "Draw them on the GPU with torch, or pass them in as a tensor.")
_HOOKS = Effect("registers a hook on a tensor", "Use a torch.autograd.Function, or drop the option.")
_SEEDS = Effect(
    "reads or sets a random generator's state", "With torch.utils.checkpoint, pass preserve_rng_state=False if you can."
)
_OUTSIDE = Effect("reaches outside the program", "Move that out of forward.")
_CLOCK = Effect("reads the clock", "Move that out of forward.")
_SEARCHES = Effect("looks up variables by computed names", "Name the variable, or keep its value in an attribute.")
_UNKNOWN = Effect("runs C code that may keep state", "Move that out of forward, or make it a torch operator in C++.")

# These are refused whoever calls them: by the module or the class that they belong to, and then by their name alone.
_BY_OWNER = {
    "time": _CLOCK,
    "_random": _DRAWS,
    **dict.fromkeys(("posix", "nt", "io", "_io", "_socket", "_queue"), _OUTSIDE),
}
_BY_NAME = {
    "urandom": _DRAWS,
    **dict.fromkeys(("now", "utcnow", "today"), _CLOCK),
    **dict.fromkeys(("print", "input", "start_new_thread", "start_joinable_thread", "_cuda_memoryStats"), _OUTSIDE),
    **dict.fromkeys(("fromfile", "tofile", "from_file"), _OUTSIDE),
    **dict.fromkeys(("register_hook", "register_prehook", "retain_grad"), _HOOKS),
}
BY_CODE = {
    Tensor.register_hook.__code__: _HOOKS,
    Tensor.register_post_accumulate_grad_hook.__code__: _HOOKS,
    logging.LogRecord.__init__.__code__: _OUTSIDE,
}
# These packages' functions use nothing but their arguments, and settings that are guarded.
_PURE = (
    "torch numpy builtins math cmath itertools functools _functools operator _operator collections _collections _abc "
    "re _sre _struct _bisect _heapq _json _string _codecs _statistics _hashlib binascii zlib unicodedata array types "
    "typing _typing datetime _datetime weakref _weakref _contextvars _warnings"
)
_PURE_PACKAGES = frozenset(_PURE.split())
_HARMLESS = frozenset({"fspath", "intern", "exc_info", "exception", "allocate_lock"})
_OF_LOCKS = frozenset({"acquire", "release", "__enter__", "__exit__"})
_SEARCHERS = frozenset({"globals", "eval", "exec", "__import__", "_getframe", "_getframemodulename"})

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
_UNDERSTOOD = frozenset(_NAMES.split()).union(cls.__name__ for cls in (*PARTS, *VIEWS))
_BOUND = ("ScriptFunction", "ProcessGroup")
_OPAQUE = ("dpfast.", "triton.", "torch._ops")
_HEAP_TYPE = 1 << 9
_WORD = struct.calcsize("P")


def is_platform(module: object) -> bool:
    """Whether a module's name is torch's, NumPy's or Python's own. Their inner data are none of the model's state."""
    return isinstance(module, str) and module.partition(".")[0] in _PLATFORM


def is_library(module: object) -> bool:
    """The platform less Python's own modules, which act for whoever calls them."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_users(function: types.FunctionType) -> bool:
    """Whether it is not the platform's."""
    return not is_platform(function.__globals__.get("__name__"))


def acts_for_library(frame: types.FrameType | None) -> bool:
    """Whether a frame runs a library's code, or Python's own on behalf of a library."""
    while frame is not None and is_platform(module := frame.f_globals.get("__name__")):
        if is_library(module):
            return True
        frame = frame.f_back
    return False


def effect_of(function: Any, frame: types.FrameType | None) -> Effect | None:
    """What stands against skipping a function written in C, when `frame` calls it, or else C code does."""
    name, package = function.__name__, _package(function)
    if name in _HARMLESS and package in _PLATFORM:
        return None
    if effect := _BY_NAME.get(name) or _BY_OWNER.get(package):
        return effect
    if issubclass(type(function.__self__), torch.Generator):
        return _SEEDS
    if acts_for_library(frame):
        return None
    caller = frame and frame.f_globals.get("__name__")
    if name == "getrecursionlimit" and caller == "inspect":
        return None
    if name in _SEARCHERS and package in ("builtins", "sys"):
        # `namedtuple`, `typing` and their like use these to name what they make.
        return None if is_platform(caller) and caller != "inspect" else _SEARCHES
    return None if package in _PURE_PACKAGES or (package == "_thread" and name in _OF_LOCKS) else _UNKNOWN


def may_give_setting(function: Any) -> bool:
    """Whether it is one of torch's getters. Autocast's are part of the cache key."""
    name = function.__name__
    return name.startswith(("get_", "_get_")) and "autocast" not in name and function.__self__ is torch._C


def drawing(generator: str) -> Refusal:
    reason = f"it draws random numbers on the CPU from {generator}, which a replay would not do again"
    return Refusal(reason, _DRAWS.fix, _DRAWS.what)


def is_understood(kind: ObjectKind) -> bool:
    """Whether a walk sees all that its objects hold. That depends on the nearest base that is written in C."""
    cls = native = kind.cls
    while not _is_native(native):
        native = native.__base__
    # A Python class may share the name of one that is listed, so only those written in C count.
    names = {base.__name__ for base in cls.__mro__ if is_platform(base.__module__) and _is_native(base)}
    is_listed = not _UNDERSTOOD.isdisjoint(names) and is_platform(native.__module__)
    is_number = "_SimpleCData" in names and cls._type_ not in "zZPO"
    # pybind11 gives all its classes one base. Its enums have `__entries`.
    is_bound = "__entries" in vars(cls) or (is_library(cls.__module__) and cls.__name__ in _BOUND)
    # A sequence that changes is checked by iterating over it, which must show all that it holds.
    if kind.is_mutable_sequence and (cls.__iter__, cls.__len__) != (kind.base.__iter__, kind.base.__len__):
        return False
    return native is object or is_listed or kind.is_array or is_number or is_bound


def is_opaque(value: Any) -> bool:
    """Whether only its identity counts."""
    cls = type(value)
    if cls.__name__ == "cython_function_or_method":  # those of NumPy that draw numbers show in their generator's state
        return is_library(value.__module__)
    return cls is dataclasses.Field or (str(cls.__module__).startswith(_OPAQUE) and not issubclass(cls, nn.Module))


def _is_native(cls: type) -> bool:
    """Whether C code makes its objects, or they are larger than their slots explain."""
    base, members = cls.__base__, vars(cls)
    if base is None or not (cls.__flags__ & _HEAP_TYPE and is_mutable(cls)):
        return True
    if type(new := members.get("__new__")) is types.BuiltinFunctionType and new.__self__ is cls:
        return True
    words = sum(type(member) is types.MemberDescriptorType for member in members.values())
    words += (cls.__dictoffset__ != base.__dictoffset__) + (cls.__weakrefoffset__ != base.__weakrefoffset__)
    return cls.__basicsize__ > base.__basicsize__ + words * _WORD


def _package(function: Any) -> str:
    """That of the function, or of the class that defines it as a method."""
    owner, module = function.__self__, function.__module__
    if type(owner) is types.ModuleType:
        module = owner.__name__
    elif module is None and owner is not None:
        classes = (*(owner.__mro__ if issubclass(type(owner), type) else ()), *type(owner).__mro__)
        definers = [cls for cls in classes if function.__name__ in vars(cls)]
        module = (definers[-1] if definers else type(owner)).__module__
    elif module is None:  # a static method
        module = "torch" if function.__qualname__.startswith(("_VariableFunctions", "TensorBase")) else "builtins"
    return str(module).partition(".")[0]
