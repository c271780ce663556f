"""A torch release that lacks a private API costs a warning, never the import or a result."""

import copy
import pkgutil
import re
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast import _torch
from dpfast._torch import fallback
from dpfast.checking.doctor import examine
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, pair, randn, wrap

ROOT = Path(__file__).parents[2]
APIS = sorted({api for feature in _torch.FEATURES for api in feature.apis})


class Lacking:
    """One of torch's modules, less one name. torch itself needs the name, so only dpfast may lose sight of it."""

    def __init__(self, module, path, api):
        self.__parts = module, path, api

    def __getattr__(self, name):
        module, path, api = self.__parts
        if f"{path}.{name}" == api:
            raise AttributeError(name)
        value = getattr(module, name)
        on_the_way = isinstance(value, types.ModuleType) and api.startswith(f"{path}.{name}.")
        return Lacking(value, f"{path}.{name}", api) if on_the_way else value


@pytest.fixture
def remove(monkeypatch):
    features = list(_torch.FEATURES)
    states = [dict(vars(feature)) for feature in features]

    def remove(api):
        def resolve_name(name):
            return pkgutil.resolve_name(name + "_gone" if name == api else name)

        monkeypatch.setattr(fallback, "pkgutil", types.SimpleNamespace(resolve_name=resolve_name))
        for module in [module for name, module in sys.modules.items() if name.startswith("dpfast._torch.")]:
            for name, value in list(vars(module).items()):
                if isinstance(value, types.ModuleType) and api.startswith(value.__name__ + "."):
                    monkeypatch.setattr(module, name, Lacking(value, value.__name__, api))
        users = [feature for feature in features if api in feature.apis]
        for feature in users:
            vars(feature).pop("fault", None)
            feature.warned = False
            assert feature.fault
        return users

    yield remove
    _torch.FEATURES[:] = features
    for feature, state in zip(features, states, strict=True):
        vars(feature).clear()
        vars(feature).update(state)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = linear(), linear()

    def forward(self, x):
        return self.last(self.first(x).tanh())


def trained(model, batches, call=lambda model, x: model(x)):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for x in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(call(model, x) * 2, x.argmax(1)) + model(x).square().mean()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            losses += [loss.item(), model(x).sum().item()]
    return losses, list(model.parameters())


@pytest.mark.long
@pytest.mark.parametrize("api", APIS)
def test_a_model_trains_to_the_right_numbers_without(api, remove):
    users = remove(api)
    ways = [({}, lambda model, x: checkpoint(model, x, use_reentrant=False)), ({"outputs": "sharded"},)]
    ways += [({"micro_batch": 2},), *[({"graphs": True},)] * (HOME.type == "cuda")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for options, *call in ways:
            bare, batches = Net(), randn(3, 6, 4)
            model = wrap(copy.deepcopy(bare), 2, **options)
            assert_close(trained(model, batches, *call), trained(bare, batches), **EXACT)
    said = [str(warning.message) for warning in caught if warning.category is dpfast.DpfastWarning]
    for feature in users:
        assert sum(text.startswith(str(feature)) for text in said) == feature.warned


@pytest.mark.filterwarnings("ignore:torch .* has no ")
@pytest.mark.parametrize("api", APIS)
def test_a_model_that_mixes_rows_is_right_without(api, remove):
    remove(api)
    model, bare = pair(Function(lambda self, x: (y := self.net(x)) - y.mean(0), net=linear()), 2)
    assert_same_step(model, bare, randn(6, 4))


def test_the_warning_and_the_doctor_name_the_api_and_the_loss(remove):
    remove("torch._C._current_graph_task_id")
    model, text = wrap(Net(), 2), r"has no torch._C._current_graph_task_id, so .* first device only"
    with pytest.warns(dpfast.DpfastWarning, match=text):
        assert not _torch.can_split()
    model(randn(4, 4))
    assert any(re.search(text, line) for line, _ in examine())


def test_an_api_that_refuses_its_arguments_falls_back_for_good(remove):
    calls = []

    @_torch.private("torch.abs", otherwise=abs, without="it is slower")
    def magnitude(number):
        calls.append(number)
        return torch.abs(number)

    with pytest.raises(TypeError):
        magnitude("the caller's own fault")
    assert magnitude(torch.tensor(-1)) == 1
    with pytest.warns(dpfast.DpfastWarning, match="has changed torch.abs, so it is slower"):
        assert magnitude(-2) == 2
    assert magnitude(-3) == 3
    assert len(calls) == 3


def test_a_probe_that_fails_or_raises_turns_the_feature_off(remove):
    for probe in (lambda: False, lambda: 1 / 0):
        with pytest.warns(dpfast.DpfastWarning, match="has changed torch.abs"):
            assert not _torch.Feature("trial", "torch.abs", without="it is slower", probe=probe).works()
    assert not _torch.Feature("trial", "torch._to_come", without="it is slower", since="99.0").works()  # no warning


def test_the_import_needs_no_private_api():
    script = """if True:
        import pkgutil, sys, torch
        for api in sys.argv[1:]:
            try:
                owner, _, name = api.rpartition(".")
                if owner.startswith("torch._C") or (owner in sys.modules and name.islower()):  # torch needs its classes
                    delattr(pkgutil.resolve_name(owner), name)
            except (AttributeError, TypeError):  # not in this release, or part of a C type
                pass
        import dpfast
        assert not dpfast._torch.can_split()
    """
    done = subprocess.run([sys.executable, "-c", script, *APIS], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("feature", _torch.FEATURES, ids=lambda feature: feature.name)
def test_this_release_has_the_feature(feature):
    if not torch.backends.cuda.is_built() and "cuda" in str(feature.fault).lower():
        pytest.skip("needs a CUDA build of torch")
    assert feature.fault is None or not feature.expected, str(feature)


def test_each_feature_has_a_canary():
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert [feature.name for feature in _torch.FEATURES if f"def test_canary_{feature.name}(" not in tests] == []
