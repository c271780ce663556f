import abc
import copy
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dpfast
from dpfast import wrapper
from tests import machine

LANES = machine.lanes(3)
HOME = LANES[0]
IMPORTS = """
import torch
import torch.nn.parallel as parallel
from torch.nn import DataParallel as a
from torch.nn.parallel import DataParallel as b, data_parallel as f
from torch.nn.parallel.data_parallel import DataParallel as c, data_parallel as g
classes = lambda: [a, b, c, torch.nn.DataParallel, parallel.DataParallel]
functions = lambda: [f, g, parallel.data_parallel]
"""


class Net(nn.Linear):
    """Its last column is the number of rows that the lane got, and 0 outside dpfast's lanes."""

    def __init__(self):
        super().__init__(2, 2, device=HOME)

    def forward(self, x):
        lane = dpfast.current_lane()
        return torch.cat([super().forward(x), x.new_full((len(x), 1), lane.size if lane else 0)], 1)


class Early(nn.DataParallel):
    def __init__(self, module):
        nn.DataParallel.__init__(self, module)
        self.label = "early"


def sizes(model):
    return model(torch.ones(4, 2, device=HOME))[:, -1].tolist()


def patched(**options):
    return dpfast.patch(device_ids=LANES, balance="even", **options)


EVEN, TORCHS = [2, 2, 1, 1], [0] * 4


@pytest.mark.parametrize("imported", ["before", "during"])
def test_every_way_of_importing_gets_ours_and_then_torchs_again(monkeypatch, imported):
    user = types.ModuleType("user")
    monkeypatch.setitem(sys.modules, "user", user)
    finders = list(sys.meta_path)
    if imported == "before":
        exec(IMPORTS, vars(user))
    with patched():
        if imported == "during":
            exec(IMPORTS, vars(user))
        assert [sizes(cls(Net())) for cls in user.classes()] == [EVEN] * 5
        assert [sizes(lambda x, f=f: f(Net(), x)) for f in user.functions()] == [EVEN] * 3
        kept = nn.DataParallel(Net())
    assert user.classes() == [wrapper.TorchDataParallel] * 5
    assert {f.__code__.co_filename for f in user.functions()} == {
        wrapper.TorchDataParallel.forward.__code__.co_filename
    }
    assert sys.meta_path == finders
    assert sizes(kept) == EVEN


def test_values_and_gradients_are_one_devices():
    net, x = Net(), torch.randn(7, 2, device=HOME)
    with patched():
        results = [model(x)[:, :2] for model in (net, nn.DataParallel(net))]
    assert_close(*((y, torch.autograd.grad(y.square().sum(), net.weight)) for y in results))


def test_the_callers_arguments_win_and_patches_nest():
    with patched(by_class={"Linear": {"balance": "speed"}}):
        assert sizes(nn.DataParallel(Net(), LANES[:2])) == [2] * 4
        assert sizes(nn.DataParallel(Net(), balance=[3, 1, 0])) == [3, 3, 3, 1]
        inner = patched(by_class={"Net": {"balance": [1, 0, 3]}})
        assert sizes(nn.DataParallel(Net())) == [1, 3, 3, 3]
        inner.undo()
        inner.undo()
        assert sizes(nn.DataParallel(Net())) == EVEN
    assert nn.DataParallel is wrapper.TorchDataParallel


def test_isinstance_and_unwrapping():
    before = [nn.DataParallel(Net()), dpfast.FastDataParallel(Net()), Early(Net())]
    with patched():
        model = nn.DataParallel(net := Net())
        assert all(isinstance(other, nn.DataParallel) for other in (*before, model))
        assert not isinstance(net, nn.DataParallel)
        assert not isinstance(model, Early)
        assert type(model) is nn.parallel.DataParallel
        assert type(model).__name__ == "DataParallel"
        assert isinstance(model, dpfast.FastDataParallel)
        assert model.module is net
        assert list(model.state_dict()) == ["module.weight", "module.bias"]
    assert isinstance(model, nn.DataParallel)


def test_subclasses_from_before_and_during_the_patch():
    with patched():

        class Late(nn.DataParallel[Net], abc.ABC):
            def __getattr__(self, name):
                try:
                    return super().__getattr__(name)
                except AttributeError:
                    return getattr(self.module, name)

        early, late = Early(Net()), Late(Net())
        assert (sizes(early), sizes(late), early.label, late.in_features) == (EVEN, EVEN, "early", 2)
        assert sizes(pickle.loads(pickle.dumps(early))) == EVEN
    assert [sizes(cls(Net())) for cls in (Early, Late)] == [TORCHS] * 2
    assert sizes(copy.deepcopy(Early(Net()))) == TORCHS
    assert sizes(copy.deepcopy(early)) == EVEN


@pytest.mark.cuda
def test_subclass_with_its_own_gather_is_told():
    with dpfast.patch():

        class Listing(nn.DataParallel):
            def gather(self, outputs, output_device):
                return outputs

        with pytest.warns(dpfast.DpfastWarning, match="Listing replaces gather"):
            assert len(Listing(Net(), [0, 0])(torch.ones(4, 2))) == 2


def test_whole_model_pickles_cross_the_patch_both_ways():
    stock = nn.DataParallel(Net(), [HOME] * 4 if HOME.type == "cuda" else None)
    stored = pickle.dumps(stock)
    with dpfast.patch(**{} if HOME.type == "cuda" else {"device_ids": [HOME] * 4}):
        for loaded in (pickle.loads(stored), pickle.loads(pickle.dumps(stock))):
            assert sizes(copy.deepcopy(loaded)) == sizes(loaded) == [1] * 4
            assert loaded.report().rows == [1] * 4
    with patched():
        model = nn.DataParallel(Net())
        sizes(model)
        stored = pickle.dumps(model)
        assert sizes(pickle.loads(stored)) == EVEN
    assert b"dpfast" not in stored
    assert type(pickle.loads(stored)) is nn.DataParallel
    assert_close(pickle.loads(stored).state_dict(), model.state_dict())
    assert sizes(pickle.loads(pickle.dumps(model))) == sizes(copy.deepcopy(model)) == EVEN


def test_plain_assignment_works_too(monkeypatch):
    monkeypatch.setattr(nn, "DataParallel", dpfast.FastDataParallel)
    assert sizes(torch.nn.DataParallel(Net(), LANES, balance="even")) == EVEN


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"balanse": "even"}, TypeError, "Did you mean balance"),
        ({"balance": "best"}, ValueError, "balance is 'best'"),
        ({"balance": [1, 2], "device_ids": [0, 1, 2]}, ValueError, "2 weights for 3"),
        ({"device_ids": 2}, ValueError, "list of devices"),
        ({"output_device": "gpu"}, ValueError, "output_device is 'gpu'"),
        ({"by_class": {Net: {}}}, TypeError, "by class name"),
        ({"by_class": {"Net": {"dim": "1"}}}, TypeError, "dim must be"),
    ],
)
def test_bad_option_patches_nothing(options, error, words):
    with pytest.raises(error, match=words):
        dpfast.patch(**options)
    assert nn.DataParallel is wrapper.TorchDataParallel
