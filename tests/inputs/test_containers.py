"""Containers of the user's own classes, as arguments, outputs and attributes."""

import collections
import time
import warnings

import pytest
from torch.testing import assert_close
from torch.utils import _pytree

from tests.oracle import EXACT, Function, linear, randn, why_once, wrap


class Pair(tuple):
    def __new__(cls, first, second=None):
        pair = super().__new__(cls, (first, second))
        pair.scale = 1
        return pair


class Named(collections.namedtuple("Named", "x")):
    pass


class Batch(list):
    def __init__(self, x, *, scale):
        super().__init__([x])
        self.scale = scale


class Table(dict):
    pass


class View(collections.abc.Mapping):
    def __init__(self, table, scale=1):
        self.table, self.scale = table, scale

    def __getitem__(self, key):
        return self.table[key]

    def __iter__(self):
        return iter(self.table)

    def __len__(self):
        return len(self.table)


CONTAINERS = {
    "tuple": Pair,
    "named tuple": Named,
    "list": lambda x: Batch(x, scale=1),
    "UserList": lambda x: collections.UserList([x]),
    "dict": lambda x: Table({0: x}),
    "UserDict": lambda x: collections.UserDict({0: x}),
    "Mapping": lambda x: View({0: x}),
}
kinds = pytest.mark.parametrize("kind", CONTAINERS)


def holding(kind, x, **attributes):
    container = CONTAINERS[kind](x)
    vars(container).update(attributes)
    return container


@kinds
def test_an_argument_keeps_its_attributes_and_they_can_choose_a_branch(kind):
    model = wrap(Function(lambda _, batch: batch[0] * batch.scale - (batch[0].mean(0) if batch._mixes else 0)))
    for call in range(7):
        x = randn(8, 4)
        wanted = x * (call % 2 + 2) - (x.mean(0) if call == 6 else 0)
        assert_close(model(holding(kind, x, scale=call % 2 + 2, _mixes=call == 6)), wanted, **EXACT)
        assert bool(why_once(model)) == (call == 6)


@kinds
def test_a_write_to_an_attribute_reaches_the_caller(kind):
    def forward(_, batch):
        batch._calls += 1
        return batch[0] * batch._calls

    model, batch = wrap(Function(forward)), holding(kind, randn(8, 4), _calls=0)
    for call in (1, 2, 3):
        assert_close(model(batch), batch[0] * call)
        assert batch._calls == call


@kinds
@pytest.mark.parametrize("has_rows", [False, True])
def test_an_output_keeps_its_attributes(kind, has_rows):
    model = wrap(Function(lambda _, x: holding(kind, x * 2, scale=3, _extra=x + 1 if has_rows else None)))
    for _ in range(4):
        output = model(x := randn(8, 4))
        assert type(output) is type(holding(kind, x))
        assert_close([output[0], output.scale, output._extra], [x * 2, 3, x + 1 if has_rows else None])
    assert bool(why_once(model)) == has_rows


@pytest.mark.parametrize("kind", sorted(CONTAINERS.keys() - {"Mapping"}))
def test_an_attribute_that_is_a_member_stays_that_member(kind):
    model, x = wrap(Function(lambda _, batch: holding(kind, y := batch.first * 2, first=y))), randn(8, 4)
    output = model(holding(kind, x, first=x))
    assert output.first is output[0]
    assert_close(output.first, x * 2)
    assert not why_once(model)


def test_a_tuple_that_is_written_in_c():
    model, x = wrap(Function(lambda _, x, when: (x * when.tm_year, when))), randn(8, 4)
    y, when = model(x, time.gmtime(0))
    assert_close(y, x * 1970)
    assert (type(when), when) == (time.struct_time, time.gmtime(0))
    assert not why_once(model)


def test_a_mapping_that_cannot_be_made_again_is_passed_as_it_is():
    class Fixed(View):
        def __init__(self, x, y):
            super().__init__({0: x + y})

    batch = Fixed(randn(8, 4), 1)
    assert_close(wrap(Function(lambda _, batch: batch[0] * 2))(batch), batch[0] * 2)


class Tree:
    def __init__(self, *members):
        self.members = list(members)


class Store(View, collections.abc.MutableMapping):
    """A mapping that is a pytree too, as a TensorDict is."""

    def __setitem__(self, key, value):
        self.table[key] = value

    def __delitem__(self, key):
        del self.table[key]


_pytree.register_pytree_node(Tree, lambda tree: (tree.members, None), lambda members, _: Tree(*members))
_pytree.register_pytree_node(
    Store, lambda own: (list(own.values()), list(own)), lambda values, keys: Store(dict(zip(keys, values, strict=True)))
)
WRITES = {
    "deque": (lambda x: collections.deque([x], 3), lambda own: own, lambda own, y: own.append(y)),
    "pytree": (Tree, lambda own: own.members, lambda own, y: own.members.append(y)),
    "mapping": (lambda x: Store({0: x}), lambda own: own, lambda own, y: own.update({1: y})),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_new_member_of_a_pytree_reaches_the_caller(kind):
    make, members, add = WRITES[kind]
    model, x = wrap(Function(lambda _, own: add(own, members(own)[0] * 2) or members(own)[1] + 1)), randn(8, 4)
    assert_close(model(given := make(x)), x * 2 + 1)
    assert members(given)[0] is x
    assert_close(members(given)[1], x * 2)


def refuse(*_):
    raise NotImplementedError


@pytest.mark.parametrize("options", [{}, {"whole_batch": True}, pytest.param({"graphs": True}, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("base", [tuple, list, set, frozenset, collections.deque, dict, collections.OrderedDict])
def test_no_code_of_a_container_that_the_module_holds_is_run(base, options):
    """e3nn's `Irrep` is a tuple with no length."""
    odd = type("Odd", (base,), dict.fromkeys(("__len__", "__iter__", "__bool__", "__getattr__"), refuse))
    held = odd({1: 2})
    net = Function(lambda net, x: net.lin(x) * (net.held is held), lin=linear())
    vars(net)["held"] = held
    model = wrap(net, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "graphs=True is set, but the module runs eagerly")
        for _ in range(4):
            assert_close(model(x := randn(8, 4)), net(x), **EXACT)
    assert bool(why_once(model)) == ("whole_batch" in options)
