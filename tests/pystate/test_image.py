"""One table of places where forward may leave a trace. Each write is found, undone and made again."""

import array
import collections
import contextvars
import functools
import sys
import types
import weakref

import pytest
import torch
from torch import nn

from dpfast.pystate import Image

np = pytest.importorskip("numpy")
Space = types.SimpleNamespace

# Each is a program: its set-up, an expression that is 1, and forward's statement that makes it 2.
BOX = "class Box: t = 1\nbox = Box()\n"
PLACES = {
    "attribute": ("self.t = 1", "self.t", "self.t = 2"),
    "renamed attribute": ("o = Space(a=0)", "1 + hasattr(o, 'b')", "o.b = o.a; del o.a"),
    "global": ("G = 1", "G", "global G; G = 2"),
    "new global": ("", "globals().get('G', 1)", "global G; G = 2"),
    "Python module": ("m = types.ModuleType('m'); m.t = 1", "m.t", "m.t = 2"),
    "deep attribute": ("self.a = Space(b=Space(c=[1]))", "self.a.b.c[0]", "self.a.b.c[0] = 2"),
    "slot": ("class S: __slots__ = ('t',)\ns = S(); s.t = 1", "s.t", "s.t = 2"),
    "empty slot": ("class S: __slots__ = ('t',)\ns = S()", "getattr(s, 't', 1)", "s.t = 2"),
    "class attribute": (BOX, "box.t", "Box.t = 2"),
    "metaclass": ("class M(type): t = 1\nclass C(metaclass=M): ...", "C.t", "type(C).t = 2"),
    "cell": (
        "def make(n):\n def bump():\n  nonlocal n; n = 2\n return bump, lambda: n\nf, g = make(1)",
        "g()",
        "f()",
    ),
    "default": ("def f(v=[1]): return v", "f()[0]", "f()[0] = 2"),
    "keyword default": ("def f(*, v=[1]): return v", "f()[0]", "f()[0] = 2"),
    "a function's attribute": ("def f(): ...\nf.t = 1", "f.t", "f.t = 2"),
    "bound method": ("v = [1]; self.f = v.append", "len(v)", "self.f(0)"),
    "method wrapper": ("v = [1]; self.f = v.__setitem__", "v[0]", "self.f(0, 2)"),
    "partial": ("class P(functools.partial): ...\nv = [1]; self.f = P(list.append, v)", "len(v)", "self.f(0)"),
    "set": ("self.s = {0}", "len(self.s)", "self.s.add(1)"),
    "deque": ("self.q = collections.deque([1], 1)", "self.q[0]", "self.q.append(2)"),
    "order": ("d = collections.OrderedDict({1: 0, 2: 0})", "[*d][0]", "d.move_to_end(1)"),
    "key": ("d = {1: 0}", "[*d][0]", "d[2] = d.pop(1)"),
    "a dict's attribute": ("d = collections.OrderedDict(); d.t = 1", "d.t", "d.t = 2"),
    "attribute dict": ("class D(dict): ...\nd = D(t=1); d.__dict__ = d", "d.t", "d.t = 2"),
    "dict key": (BOX + "d = {box: 0}", "box.t", "[*d][0].t = 2"),
    "list in a tuple": ("self.v = ([1],)", "self.v[0][0]", "self.v[0][0] = 2"),
    "large list": ("self.v = [1] * 5000", "self.v[9]", "self.v[9] = 2"),
    "NumPy array": ("a = np.ones(())", "a.item()", "a.fill(2)"),
    "masked array": ("a = np.ma.array([1])", "a[0]", "a[0] = 2"),
    "array": ("a = array.array('d', [1])", "len(a)", "a.append(0)"),
    "bytearray": ("a = bytearray([1])", "a[0]", "a[0] = 2"),
    "context variable": ("c = contextvars.ContextVar('c', default=1)", "c.get()", "c.set(2)"),
    "its value": ("c = contextvars.ContextVar('c'); c.set([1])", "c.get()[0]", "c.get()[0] = 2"),
    "weak target": (BOX + "box.t = 1; self.r = weakref.ref(box)", "box.t", "self.r().t = 2"),
    "weak values": (BOX + "box.t = 1; d = weakref.WeakValueDictionary(a=box)", "box.t", "d['a'].t = 2"),
    "mapping proxy": ("p = types.MappingProxyType({'a': [1]})", "p['a'][0]", "p['a'][0] = 2"),
    "cached result": ("f = functools.cache(lambda: {0: 1}); f()", "f()[0]", "f()[0] = 2"),
    "result in a bounded cache": ("f = functools.lru_cache(4)(lambda: {0: 1}); f()", "f()[0]", "f()[0] = 2"),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_write_is_found_and_undone(place):
    prepare, expression, statement = PLACES[place]
    program = {library.__name__: library for library in (array, collections, contextvars, functools, types, weakref)}
    program.update(__name__="program", np=np, Space=Space, self=nn.Module())
    exec(f"{prepare}\ndef forward(self):\n {statement}", program)
    image, module, forward = Image(), program["self"], program["forward"]
    image.token(module)
    image.enter(forward.__code__, program)
    image.token(module)
    image.open(is_current=True)
    assert image.writes() == []
    forward(module)
    redo = image.undo(image.writes())
    assert (eval(expression, program), image.writes()) == (1, [])
    redo()
    assert eval(expression, program) == 2


@pytest.mark.parametrize("size", [2, None])
def test_filling_an_lru_cache_is_no_write(size):
    module, image = nn.Module(), Image()
    module.table = functools.lru_cache(size)(lambda n: [n])
    for n in range(4):
        image.token(module)
        image.open(is_current=True)
        module.table(n)
        assert image.writes() == []
        image.close(forget=False)


def test_an_image_keeps_nothing_alive_that_the_program_holds_weakly():
    module, image, target = nn.Module(), Image(), nn.Module()
    module.parent = weakref.ref(target)
    token = image.token(module)
    image.open()
    assert image.knows(target)
    image.close(forget=False)
    assert image.token(module) == token
    del target
    assert module.parent() is None


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: {"a": [Space(b=x)]},
        lambda x: {x: 0},
        lambda x: lambda: x,
        lambda x: lambda own=x: own,
        lambda x: functools.partial(print, end=x),
        lambda x: x.add,
        lambda x: {0: x}.values(),
        weakref.ref,
    ],
)
def test_a_tensor_is_found_inside_whatever_holds_it(hold):
    x, image = torch.ones(1), Image()
    assert any(own is x for own in image.inside(hold(x)))


@pytest.mark.parametrize(("old", "new"), [(4, torch.ones(4)), (1, 1.0), (1, True), (-1, -2)])
def test_values_that_hash_alike_give_other_tokens(old, new):
    module, image, tokens = nn.Module(), Image(), set()
    for module.scale in (old, new):
        tokens.add(image.token(module))
    assert len(tokens) == 2


def test_a_token_makes_no_python_call_for_each_place():
    def calls(count):
        kinds = [type("Layer", (nn.Linear,), {"gain": 1}) for _ in range(count)]
        module, image, events = nn.Sequential(*(kind(1, 1) for kind in kinds)), Image(), []
        before = image.token(module)
        sys.setprofile(lambda _, event, __: events.append(event))
        try:
            assert image.token(module) == before
        finally:
            sys.setprofile(None)
        kinds[-1].gain = 2
        assert image.token(module) != before
        return events.count("call")

    assert calls(2) == calls(20)
