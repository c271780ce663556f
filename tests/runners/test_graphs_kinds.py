"""One table of places where a program may keep a number. After a change, no replay gives the old one."""

import array
import builtins
import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import decimal
import enum
import functools
import gc
import importlib
import inspect
import io
import logging
import mmap
import operator
import os
import queue
import re
import sys
import threading
import types
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from dpfast import DpfastWarning, current_lane
from dpfast.pystate import Reach, Trace
from dpfast.replicas import ModuleSnapshot
from tests.oracle import HOME, Function, randn, wrap
from tests.replays import replays

pytestmark = pytest.mark.cuda
np = pytest.importorskip("numpy")
Space = types.SimpleNamespace

# Each is a program: its set-up, an expression that is 1, and a statement that makes it 2. `self` is the module.
BOX = "class Box: t = 1\nbox = Box()\n"
COMPUTED_ON_A_RESULT = "getattr(getattr(f('x'), n[0]), n[1])"
GUARDED = {
    "thread-local": ("local = threading.local()", "getattr(local, 't', 1)", "local.t = 2"),
    "thread-local class": ("class L(threading.local): t = 1\nlocal = L()", "local.t", "local.t = 2"),
    "weak values": (BOX + "d = weakref.WeakValueDictionary(a=box)", "d['a'].t", "box.t = 2"),
    "weak keys": (BOX + "d = weakref.WeakKeyDictionary({box: 0})", "sum(k.t for k in d)", "box.t = 2"),
    "weak set": (BOX + "s = weakref.WeakSet([box])", "sum(k.t for k in s)", "box.t = 2"),
    "weak method": (BOX + "Box.f = lambda b: b.t\nm = weakref.WeakMethod(box.f)", "m()()", "box.t = 2"),
    "weak target's end": (BOX + "r = weakref.ref(box)", "1 if r() else 2", "del box"),
    "dict key": (BOX + "d = {box: 0}", "sum(k.t for k in d)", "box.t = 2"),
    "dict view": ("d = {'a': 1}; v = d.values()", "sum(v)", "d['a'] = 2"),
    "mapping proxy": ("d = {'a': [1]}; p = types.MappingProxyType(d)", "p['a'][0]", "d['a'][0] = 2"),
    "chain map": ("d = {}; c = collections.ChainMap(d, {'a': 1})", "c['a']", "d['a'] = 2"),
    "order": ("class D(collections.OrderedDict): ...\nd = D({1: 0, 2: 0})", "[*d][0]", "d.move_to_end(1)"),
    "a dict's attribute": ("d = collections.OrderedDict(); d.t = 1", "d.t", "d.t = 2"),
    "a number's attribute": ("class N(float): ...\nn = N(); n.t = 1", "n.t", "n.t = 2"),
    "enum member": ("class E(enum.Enum): A = 0\nE.A.t = 1", "E.A.t", "E.A.t = 2"),
    "enum's value": ("class E(enum.Enum): A = [1]\nself.e = E.A", "self.e.value[0]", "E.A.value[0] = 2"),
    "enum argument": ("class E(enum.Enum): A = 0\nE.A.t = 1; given = E.A", "argument.t", "E.A.t = 2"),
    "builtin": ("patch(builtins, 'T', 1)", "T", "builtins.T = 2"),
    "builtin to come": ("", "getattr(builtins, 'T', 1)", "patch(builtins, 'T', 2)"),
    "global that hides a builtin": ("", "abs(1)", "abs = {1: 2}.get"),
    "variable put on torch": ("patch(torch, 'held', [1])", "torch.held[0]", "torch.held[0] = 2"),
    "attribute put on nn.Module": ("", "getattr(self, 'extra', 1)", "patch(nn.Module, 'extra', 2)"),
    "sys.argv": ("patch(sys, 'argv', ['1'])", "int(sys.argv[0])", "sys.argv[0] = '2'"),
    "sys.modules": ("space.t = 1", "sys.modules['program'].t", "space.t = 2"),
    "computed Python module": ("space.t = [1]; n = 'program'", "sys.modules[n].t[0]", "space.t[0] = 2"),
    "import_module": ("space.t = 1", "importlib.import_module('program').t", "space.t = 2"),
    "computed variable": ("m = types.ModuleType('m'); m.t1 = 1; n = 1", "getattr(m, f't{n}')", "m.t1 = 2"),
    "a module's __getattr__": ("m = types.ModuleType('m'); v = [1]; m.__getattr__ = lambda _: v[0]", "m.t", "v[0] = 2"),
    "computed twice": ("self.a1 = Space(b1=1); n = 1", "getattr(getattr(self, f'a{n}'), f'b{n}')", "self.a1.b1 = 2"),
    "computed on a result": ("o = Space(a=Space(b=1)); f = lambda _: o; n = 'ab'", COMPUTED_ON_A_RESULT, "o.a.b = 2"),
    "vars": ("o = Space(a=Space(b=1))", "[*vars([*vars(o).values()][0]).values()][0]", "o.a.b = 2"),
    "asdict": (
        "A = dataclasses.make_dataclass('A', ['f']); o = A(A(1))",
        "[*[*dataclasses.asdict(o).values()][0].values()][0]",
        "o.f.f = 2",
    ),
    "format": ("o = Space(a=Space(b=1))", "int('{0.a.b}'.format(o))", "o.a.b = 2"),
    "cached result": ("f = functools.cache(lambda: [1]); f()", "f()[0]", "f()[0] = 2"),
    "cleared cache": ("G = 1; f = functools.lru_cache(4)(lambda: G); f()", "f()", "G = 2; f.cache_clear(); f()"),
    "result in a bounded cache": ("f = functools.lru_cache(4)(lambda: [1]); f()", "f()[0]", "f()[0] = 2"),
    "cached property": (
        "class C:\n t = functools.cached_property(lambda c: G)\nG = 1; c = C(); c.t",
        "c.t",
        "G = 2; del c.t; c.t",
    ),
    "property": ("class C:\n t = property(lambda c: c._t)\nc = C(); c._t = 1", "c.t", "c._t = 2"),
    "descriptor": (
        "class D:\n v = 1\n def __get__(d, *_): return d.v\nd = D()\nclass C: t = d\nc = C()",
        "c.t",
        "d.v = 2",
    ),
    "__getattr__": ("class C:\n def __getattr__(c, k): return d[k]\nd = {'t': 1}; c = C()", "c.t", "d['t'] = 2"),
    "metaclass": ("class M(type): t = 1\nclass C(metaclass=M): ...", "C.t", "M.t = 2"),
    "bases": ("class A: t = 1\nclass B: t = 2\nclass C(A): ...", "C.t", "C.__bases__ = (B,)"),
    "dunder table": ("class C: __table__ = [1]", "C.__table__[0]", "C.__table__[0] = 2"),
    "a class's name": ("class C: ...", "len(C.__name__)", "C.__name__ = 'CC'"),
    "docstring": ("def f(): '1'", "int(f.__doc__)", "f.__doc__ = '2'"),
    "cell": ("c = types.CellType(1)", "c.cell_contents", "c.cell_contents = 2"),
    "keyword default": ("def f(*, t=1): return t", "f()", "f.__kwdefaults__['t'] = 2"),
    "bound C method": ("d = {0: 1}; get = d.get", "get(0)", "d[0] = 2"),
    "slice": ("v = [1]; s = slice(v)", "s.stop[0]", "v[0] = 2"),
    "exception": ("e = ValueError(1)", "e.args[0]", "e.args = (2,)"),
    "context default": ("v = [1]; c = contextvars.ContextVar('c', default=v)", "c.get()[0]", "v[0] = 2"),
    "event": ("e = threading.Event()", "1 + e.is_set()", "e.set()"),
    "log level": ("log = logging.Logger('a', 30)", "1 + log.isEnabledFor(10)", "log.level = 10; log._cache.clear()"),
    "NumPy scalar": ("self.t = np.float32(1)", "float(self.t)", "self.t = np.float32(2)"),
    "masked array": ("a = np.ma.array([1, 1], mask=[0, 1])", "int(a.sum())", "a.mask[1] = False"),
    "array": ("a = array.array('d', [1])", "a[0]", "a[0] = 2"),
    "pattern": ("p = re.compile('a')", "len(p.findall('abb'))", "p = re.compile('b')"),
    "setting of torch": (
        "patch(torch.backends.mkldnn, 'enabled', True)",
        "2 - torch.backends.mkldnn.enabled",
        "torch.backends.mkldnn.enabled = False",
    ),
    "gradient": ("t = torch.ones(1); t.grad = t + 0", "t.grad.item()", "t.grad = t + 1"),
    "under a decorator of torch": ("v = [1]; f = torch.no_grad()(lambda: v[0])", "f()", "v[0] = 2"),
}
EAGER = {
    "globals()": ("G = 1", "globals()['G']", "G = 2"),
    "eval": ("G = 1", "eval('G')", "G = 2"),
    "frame": ("G = 1", "inspect.currentframe().f_globals['G']", "G = 2"),
    "getattr by another name": ("o = Space(a=Space(b=1)); f = getattr; n = 'ab'", "f(f(o, n[0]), n[1])", "o.a.b = 2"),
    "attrgetter": ("o = Space(a=Space(b=1)); f = operator.attrgetter('a.b')", "f(o)", "o.a.b = 2"),
    "weak proxy": (BOX + "p = weakref.proxy(box)", "p.t", "box.t = 2"),
    "large UserDict": ("d = collections.UserDict.fromkeys(range(5000), 1)", "d[0]", "d[0] = 2"),
    "list that hides": ("class L(list): __iter__ = lambda _: iter(())\nv = L([1])", "v[0]", "v[0] = 2"),
    "array of objects": (BOX + "a = np.array([box])", "a[0].t", "box.t = 2"),
    "NumPy record": ("a = np.ones(1, [('t', 'f8')]); r = a[0]", "float(r['t'])", "a['t'] = 2"),
    "memoryview": ("b = bytearray([1]); m = memoryview(b)", "m[0]", "b[0] = 2"),
    "mmap": ("m = mmap.mmap(-1, 1); m[0] = 1", "m[0]", "m[0] = 2"),
    "storage": ("t = torch.ones(1, dtype=torch.uint8); s = t.untyped_storage()", "s[0]", "t.fill_(2)"),
    "ctypes array": ("a = (ctypes.c_int * 1)(1)", "a[0]", "a[0] = 2"),
    "ctypes pointer": ("n = ctypes.c_int(1); p = ctypes.pointer(n)", "p[0]", "n.value = 2"),
    "ctypes function": ("v = [1]; f = ctypes.PYFUNCTYPE(ctypes.c_int)(lambda: v[0])", "f()", "v[0] = 2"),
    "text buffer": ("f = io.StringIO('1')", "int(f.getvalue())", "f.write('2')"),
    "queue": ("q = queue.SimpleQueue()", "1 + q.qsize()", "q.put(0)"),
    "lock": ("lock = threading.Lock()", "1 + lock.locked()", "lock.acquire()"),
    "C function behind a partial": ("q = queue.SimpleQueue(); f = functools.partial(q.qsize)", "1 + f()", "q.put(0)"),
    "interpreter setting": (
        "n = sys.getrecursionlimit(); undo(sys.setrecursionlimit, n)",
        "1 + sys.getrecursionlimit() - n",
        "sys.setrecursionlimit(n + 1)",
    ),
    "decimal context": ("c = decimal.getcontext(); patch(c, 'prec', 1)", "decimal.getcontext().prec", "c.prec = 2"),
    "thread": ("t = threading.current_thread(); patch(t, 't', 1)", "threading.current_thread().t", "t.t = 2"),
    "argument's attribute": ("class D(dict): ...\ngiven = D(a=1); given.t = [1]", "argument.t[0]", "given.t[0] = 2"),
    "seed": ("torch.manual_seed(1)", "torch.initial_seed()", "torch.manual_seed(2)"),
}
LIBRARIES = (array, builtins, collections, contextvars, ctypes, dataclasses, decimal, enum, functools, importlib)
LIBRARIES += (inspect, io, logging, mmap, operator, os, queue, re, sys, threading, types, weakref, torch)


ONCE = ("gradient", "weak proxy", "queue", "C function behind a partial")  # unless forward asks for its lane


@pytest.mark.parametrize(
    ("kind", "asks"), [(kind, False) for kind in GUARDED | EAGER] + [(kind, True) for kind in ONCE]
)
def test_no_replay_is_stale(kind, asks, monkeypatch):
    prepare, expression, change = (GUARDED | EAGER)[kind]
    space = types.ModuleType("program")
    monkeypatch.setitem(sys.modules, "program", space)
    program = vars(space)
    program.update({library.__name__: library for library in LIBRARIES}, nn=nn, np=np, Space=Space, space=space)
    program["current_lane"], expression = current_lane, f"(current_lane(), {expression})[1]" if asks else expression
    exec(f"class Net(nn.Module):\n def forward(self, x, argument): return x * ({expression})", program)
    with contextlib.ExitStack() as stack, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        patch = functools.partial(monkeypatch.setattr, raising=False)
        program.update(self=program["Net"](), given=None, patch=patch, undo=stack.callback)
        exec(prepare, program)
        model, x = wrap(program["self"], 1, graphs=True), torch.ones(1, device=HOME)
        values = [model(x, program["given"]).item() for _ in range(3)]
        exec(change, program)
        values += [model(x, program["given"]).item() for _ in range(2)]
    said = [str(warning.message) for warning in said if warning.category is DpfastWarning]
    assert values == [1, 1, 1, 2, 2]
    if kind in ONCE and not asks:
        assert "did without graphs" in repr(model.report())
    else:
        assert (replays(model), len(said)) == ((2, 0) if kind in GUARDED else (0, 1)), said


def test_what_cannot_be_checked_is_no_obstacle_where_forward_cannot_reach_it():
    class Inner(nn.Module):
        def forward(self, x):
            return x * getattr(self, f"gain{x.dim()}", 1)

    config = dataclasses.make_dataclass("Config", ["gain", "jobs"])(2, queue.SimpleQueue())
    module = Function(lambda self, x: self.inner(x) * self.config.gain, inner=Inner(), config=config)
    module.trainer = Space(iteration=0, config=Space(training=queue.SimpleQueue()), batches=iter(()))
    model = wrap(module, 1, graphs=True)
    for module.trainer.iteration in range(4):
        model(randn(2, 4))
    assert replays(model) == 2


def test_a_walk_keeps_no_class_or_code_alive():
    def run():
        space = {}
        exec("class Twice(list):\n def __call__(self, x): return 2 * x * (1 + self.count(0))", space)
        module, trace = Function(lambda self, x: self.twice(x), twice=space["Twice"]()), Trace()
        with trace.following():
            module(1)
        assert Reach(ModuleSnapshot(module, torch.device("cpu")), trace).refusal is None
        return [weakref.ref(part) for part in (module, space["Twice"], space["Twice"].__call__.__code__)]

    references = run()
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_walk_of_ten_times_the_modules_makes_ten_times_the_calls():
    def calls(count):
        shared = [Space(gain=1) for _ in range(count)]
        layers = [Function(lambda self, x: x * getattr(self, f"s{1}")[0].gain, s1=shared) for _ in range(count)]
        for layer in layers:
            layer.weight = nn.Parameter(torch.ones(1))
            parametrize.register_parametrization(layer, "weight", nn.Identity())
        module, trace, events = nn.Sequential(*layers), Trace(), collections.Counter()
        with trace.following():
            module(1)
        snapshot = ModuleSnapshot(module, torch.device("cpu"))
        sys.setprofile(lambda _, event, __: events.update([event]))
        try:
            reach = Reach(snapshot, trace)
        finally:
            sys.setprofile(None)
        assert reach.refusal is None
        return events.total(), reach.guards.count

    few, many = calls(8), calls(80)
    assert all(small < large < 10 * small for small, large in zip(few, many, strict=True))
