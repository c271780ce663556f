"""A torch release that lacks a private API costs a warning, never the import or a result."""

import copy
import inspect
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
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast import _torch
from dpfast._torch import fallback
from dpfast.checking.doctor import examine
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, pair, randn, wrap

ROOT = Path(__file__).parents[2]
APIS = sorted({api for feature in _torch.FEATURES for api in feature.apis})
each_feature = pytest.mark.parametrize("feature", _torch.FEATURES, ids=lambda feature: feature.name)


class Lacking:
    """One of torch's modules, less some names. torch itself needs them, so only dpfast may lose sight of them."""

    def __init__(self, module, path, apis):
        self.__parts = module, path, apis

    def __getattr__(self, name):
        module, path, apis = self.__parts
        if f"{path}.{name}" in apis:
            raise AttributeError(name)
        value = getattr(module, name)
        return Lacking(value, f"{path}.{name}", apis) if leads_to(value, f"{path}.{name}", apis) else value


def leads_to(value, path, apis):
    return isinstance(value, types.ModuleType) and any(api.startswith(f"{path}.") for api in apis)


@pytest.fixture
def remove(monkeypatch):
    features = list(_torch.FEATURES)
    states = [dict(vars(feature)) for feature in features]

    def remove(*apis):
        def resolve_name(name):
            return pkgutil.resolve_name(name + "_gone" if name in apis else name)

        gone = [pkgutil.resolve_name(api) for api in apis]
        gone = [inspect.unwrap(own) for own in gone if callable(own)]
        monkeypatch.setattr(fallback, "pkgutil", types.SimpleNamespace(resolve_name=resolve_name))
        for module in [module for name, module in sys.modules.items() if name.startswith("dpfast._torch.")]:
            for name, value in list(vars(module).items()):
                if leads_to(value, getattr(value, "__name__", ""), apis):
                    monkeypatch.setattr(module, name, Lacking(value, value.__name__, apis))
                elif any(value is own for own in gone):  # it was looked up at import
                    monkeypatch.setattr(module, name, None)
        users = [feature for feature in features if not set(apis).isdisjoint(feature.apis)]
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


def own_apis(feature):
    """Without those that the split needs too, or the model would not reach the feature."""
    apis = [api for api in feature.apis if feature is _torch.splitting or api not in _torch.splitting.apis]
    assert apis or not torch.backends.cuda.is_built()
    return apis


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


@pytest.mark.parametrize("api", APIS)
def test_one_missing_api_turns_its_feature_off(api, remove):
    for feature in remove(api):
        with pytest.warns(dpfast.DpfastWarning, match=f"has no {api}, so "):
            assert not feature.works()


@pytest.mark.long
@each_feature
def test_a_model_trains_to_the_right_numbers_without(feature, remove):
    users = remove(*own_apis(feature))
    ways = [({}, lambda model, x: checkpoint(model, x, use_reentrant=False)), ({"outputs": "sharded"},)]
    ways += [({"micro_batch": 2},), *[({"graphs": True},)] * (HOME.type == "cuda")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for options, *call in ways:
            bare, batches = Net(), randn(3, 6, 4)
            model = wrap(copy.deepcopy(bare), 2, **options)
            assert_close(trained(model, batches, *call), trained(bare, batches), **EXACT)
    said = [str(warning.message) for warning in caught if warning.category is dpfast.DpfastWarning]
    for user in users:
        assert sum(text.startswith(str(user)) for text in said) == user.warned


@pytest.mark.filterwarnings("ignore:torch .* has no ")
@each_feature
def test_a_model_that_mixes_rows_is_right_without(feature, remove):
    remove(*own_apis(feature))
    model, bare = pair(Function(lambda self, x: (y := self.net(x)) - y.mean(0), net=linear()), 2)
    assert_same_step(model, bare, randn(6, 4))


def test_the_warning_and_the_doctor_name_the_api_and_the_loss(remove):
    remove(*_torch.splitting.apis)
    model, text = wrap(Net(), 2), rf"has no {_torch.splitting.apis[0]}, so .* first device only"
    with pytest.warns(dpfast.DpfastWarning, match=text):
        assert not _torch.can_split()
    model(randn(4, 4))
    assert any(re.search(text, line) for line, _ in examine())


@pytest.mark.filterwarnings("ignore:torch .* has no ")
def test_with_no_split_the_optimizer_steps_whole_and_transfers_are_refused(remove):
    remove(*_torch.splitting.apis)
    models = [bare := linear(), copy.deepcopy(bare)]
    plain = torch.optim.Adam(bare.parameters())
    ours = dpfast.ShardedOptimizer(models[1].parameters(), torch.optim.Adam, devices=lanes(2))
    for x in randn(2, 6, 4):
        for model, optimizer in zip(models, (plain, ours), strict=True):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert_close(models[1].state_dict(), bare.state_dict(), **EXACT)
    for call in (lambda: dpfast.scatter(x, lanes(2)), lambda: dpfast.gather([x], HOME)):
        with pytest.raises(RuntimeError, match=r"cannot run, since torch .* has no torch\..* Upgrade dpfast"):
            call()


def test_the_probes_pass_in_any_mode():
    def faults(x):
        found.extend(type(feature).fault.func(feature) for feature in _torch.FEATURES)
        return x.sum()

    found = []
    torch.func.grad(faults)(torch.ones(1))
    for mode in (FakeTensorMode(), torch.device("meta"), torch.inference_mode()):
        with mode:
            faults(torch.ones(1))
    assert set(found) == {None}


def test_a_probe_that_fails_or_raises_turns_the_feature_off(remove):
    for probe in (lambda: False, lambda: 1 / 0):
        with pytest.warns(dpfast.DpfastWarning, match="has changed torch.abs"):
            assert not _torch.Feature("trial", "torch.abs", without="it is slower", probe=probe).works()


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


@each_feature
def test_this_release_has_the_feature(feature):
    assert feature.fault is None, str(feature)


def test_each_api_has_a_canary():
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    names = [need.name for feature in _torch.FEATURES for need in feature.needs]
    assert [name for name in names if f"def test_canary_{name}(" not in tests] == []
