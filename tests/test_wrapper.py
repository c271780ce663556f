"""nn.DataParallel's own surface."""

import copy
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dpfast
from dpfast import DpfastWarning, FastDataParallel
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, mlp, pair, randn, wrap
from tests.replicas.test_replicas import TORCHSCRIPT


@pytest.mark.virtual
@pytest.mark.parametrize("arguments", [(), ([2, 1], 3, 1), (["cuda:1", torch.device("cuda", 0)], -1), ([1],)])
def test_attributes_are_nn_data_parallels(arguments):
    ours, theirs = (cls(nn.Linear(2, 2), *arguments) for cls in (FastDataParallel, nn.DataParallel))
    assert isinstance(ours, nn.DataParallel)
    for name in ("device_ids", "output_device", "dim", "src_device_obj"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.module.weight.device == theirs.module.weight.device
    assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_ids": []}, "device_ids is empty"),
        ({"device_ids": 2}, "device_ids must be a list"),
        ({"device_ids": ["meta"]}, "device_ids has 'meta'"),
        ({"device_ids": [0.5]}, "device_ids has 0.5"),
        ({"output_device": "gpu"}, "output_device has 'gpu'"),
        ({"dim": "0"}, "dim must"),
        ({"balance": "fast"}, "balance is 'fast'"),
        ({"balance": [1, 2, 3]}, "3 weights for 2 devices"),
        ({"balance": [0, 0]}, "not all 0"),
        ({"balance": [1, float("nan")]}, "finite"),
        ({"balance": [1, -1]}, "0 or more"),
        ({"balance": 2}, "balance is 2"),
        ({"cost": [1]}, "cost must"),
        ({"in_dims": ("rows",)}, "in_dims has 'rows'"),
        ({"in_dims": {"inptu": 0}}, "in_dims names 'inptu'.*It takes: input"),
        ({"out_dims": "host"}, "out_dims has 'host'"),
        ({"pad_value": "0"}, "pad_value must"),
        ({"outputs": "lazy"}, "outputs is 'lazy'"),
        ({"scalars": "mean"}, "scalars is 'mean'"),
        ({"micro_batch": 0}, "micro_batch must"),
        ({"micro_batch": True}, "micro_batch must"),
        ({"graphs": "yes"}, "graphs must"),
        ({"sync_batchnorm": True, "micro_batch": 1}, "sync_batchnorm and micro_batch"),
        ({"sync_batchnorm": True, "graphs": True}, "sync_batchnorm and graphs"),
        ({"graphs": True, "micro_batch": 1}, "micro_batch and graphs"),
        ({"legacy": 1}, "legacy must"),
        ({"whole_batch": [3]}, "whole_batch has 3"),
        ({"whole_batch": nn.ReLU()}, "whole_batch has an instance of ReLU"),
        ({"whole_batch": "forward", "micro_batch": 1}, "whole_batch and micro_batch"),
        ({"whole_batch": "forward", "graphs": True}, "whole_batch and graphs"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FastDataParallel(linear(), **{"device_ids": lanes(2), **options})


@pytest.mark.cuda
def test_wrapping_before_moving():
    bare = mlp()
    with pytest.raises(ValueError, match="device_ids has 99"):
        FastDataParallel(bare, [0, 99])
    model = wrap(copy.deepcopy(bare).cpu())
    with pytest.raises(RuntimeError, match=r"on device cuda:0 \(device_ids\[0\]\).*0\.weight"):
        model(randn(8, 4))
    assert_same_step(model.to(HOME), bare, randn(8, 4))


def test_the_first_device_need_not_be_gpu_zero():
    devices = lanes(4)[::-1][:3]
    model, bare = FastDataParallel(mlp().to(devices[0]), devices), mlp()
    bare.load_state_dict(model.module.state_dict())
    x = randn(7, 4)
    model(x).sum().backward(), bare(x).sum().backward()
    assert_close(model.module[0].weight.grad.to(HOME), bare[0].weight.grad, **EXACT)


def test_one_device_runs_the_module_itself():
    def forward(self, batch):
        self.calls += 1
        return self.net(batch["x"]).sum()

    model = wrap(Function(forward, net=linear().cpu(), calls=0), 1)
    assert model({"x": randn(3, 4).cpu()}).shape == ()
    assert model.module.calls == 1
    assert "Nothing is split" in model.report().findings[0]


def test_with_no_gpu_the_module_runs_as_it_is_and_doctor_works():
    script = (
        "import runpy, sys, torch, dpfast; torch.manual_seed(0); net = torch.nn.Linear(2, 2); x = torch.randn(3, 2)\n"
        "for ids, options in ((None, {}), ([0, 1], {'balance': [1, 2]}), (None, {'micro_batch': 2})):\n"
        "    model = dpfast.FastDataParallel(net, ids, **options)\n"
        "    print(model.device_ids, torch.allclose(model(x), net(x)), dpfast.check(model, x).ok)\n"
        "sys.argv = ['dpfast', 'doctor']; runpy.run_module('dpfast', run_name='__main__')"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=True)
    assert done.stdout.startswith("[] True True\n" * 3)
    assert "no GPU is visible" in done.stdout
    assert "trial on cpu, cpu: Outputs, gradients and state equal" in done.stdout


def test_attributes_may_change_between_calls():
    model, bare = pair(mlp())
    assert_same_step(model, bare, randn(8, 6, 4))
    model.device_ids, model.dim = model.device_ids[:2], 1
    assert_same_step(model, bare, randn(8, 6, 4))
    assert model.report().rows == [3, 3]


@pytest.mark.virtual
@pytest.mark.parametrize("step", ["scatter", "replicate", "parallel_apply", "gather"])
@pytest.mark.parametrize("how", ["subclass", "instance", "base class"])
def test_a_replaced_step_runs_with_one_warning(step, how, monkeypatch):
    calls, stock = [], getattr(nn.DataParallel, step)

    def replacement(self, *args):
        calls.append(step)
        return stock(self, *args)

    bare = mlp()
    model = type("Custom", (FastDataParallel,), {step: replacement} if how == "subclass" else {})(
        copy.deepcopy(bare), [0, 1]
    )
    if how != "subclass":
        monkeypatch.setattr(
            *((model, step, replacement.__get__(model)) if how == "instance" else (nn.DataParallel, step, replacement))
        )
    with pytest.warns(DpfastWarning, match=f"replaces {step}"):
        model(randn(4, 4))
    assert_same_step(model, bare, randn(4, 4))
    assert calls == [step] * 2


@pytest.mark.cuda
def test_the_wrapper_can_take_the_place_of_nn_data_parallel(monkeypatch):
    bare = mlp()
    stock = nn.DataParallel(copy.deepcopy(bare), lanes(2))
    monkeypatch.setattr(nn, "DataParallel", FastDataParallel)
    reopened = object.__new__(FastDataParallel)
    reopened.__setstate__(stock.__getstate__())
    for model in (nn.DataParallel(copy.deepcopy(bare), lanes(2)), reopened):
        assert_same_step(model, bare, randn(4, 4))
        assert model.report().rows == [2, 2]


def test_unknown_attributes_reach_the_module():
    model = wrap(linear(3, 2))
    assert (model.in_features, model.weight) == (3, model.module.weight)
    with pytest.raises(AttributeError, match="absent"):
        _ = model.absent


def test_assigning_the_modules_attribute_through_the_wrapper_reaches_it():
    module = Function(lambda self, x: self.net(x) * self.scale + self.shift, net=linear(), scale=1.0, dim=7)
    module.register_buffer("shift", randn(4))
    model, head, x = wrap(module), linear(), randn(8, 4)
    model.scale *= 0.5
    model.net, model.shift = head, torch.zeros_like(module.shift)
    assert_close(model(x), head(x) * 0.5)
    assert list(model.state_dict()) == [f"module.{key}" for key in module.state_dict()]
    del model.scale
    assert (hasattr(module, "scale"), module.dim, model.dim) == (False, 7, 0)


def test_every_module_can_get_a_buffer_of_one_name():
    """As thop gives each a counter."""
    model = wrap(mlp())
    model.apply(lambda module: module.register_buffer("count", torch.zeros(1, device=HOME)))
    model.count += 1
    assert (model.count.item(), model.module.count.item()) == (1, 0)


def test_new_names_methods_and_read_only_properties_stay_on_the_wrapper():
    class Net(nn.Linear):
        device = property(lambda self: self.weight.device)

        def encode(self, x):
            return self(x)

    model, x = wrap(Net(4, 4).to(HOME, torch.float64)), randn(8, 4)
    model.epoch, model.device, model.encode = 3, "any", model.method("encode")
    assert {"epoch", "device", "encode"} <= vars(model).keys() - vars(model.module).keys()
    assert_close(model.encode(x), model.module(x))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_carry_the_options_but_no_replicas(clone):
    model, bare = pair(mlp(64), balance=[1, 2, 3, 2], outputs="sharded")
    size = len(pickle.dumps(model))
    assert_same_step(model, bare, randn(8, 64))
    assert len(pickle.dumps(model)) < size + 100
    twin = clone(model)
    assert_same_step(twin, bare, randn(8, 64))
    assert twin.report().rows == [1, 2, 3, 2]


@pytest.mark.parametrize("prefixed", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("make", [lambda: mlp(norm=True), lambda: Function(None, module=linear())])
def test_checkpoints_load_with_or_without_the_prefix(prefixed, nested, make):
    saved, model, file = make(), wrap(make()), io.BytesIO()
    source, target = wrap(saved) if prefixed else saved, model
    if nested:
        source, target = nn.Sequential(source), nn.Sequential(target)
    torch.save(source.state_dict(), file)
    file.seek(0)
    state = torch.load(file)
    keys = list(state)
    target.load_state_dict(state)
    assert list(state) == keys
    assert_close(model.module.state_dict(), saved.state_dict())
    del state[keys[0]]
    with pytest.raises(RuntimeError, match="Missing key"):
        target.load_state_dict(state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", [pytest.param("trace", marks=TORCHSCRIPT), "export"])
def test_tracing_and_export_record_the_module_on_one_device(how):
    model, bare = pair(mlp())
    x, sample = randn(8, 4), (randn(8, 4),)
    recorded = torch.jit.trace(model, sample) if how == "trace" else torch.export.export(model, sample).module()
    assert_close(recorded(x), bare(x), **EXACT)


def test_the_functional_form():
    module, x = Function(lambda self, x=None, gain=1: self.net(x) * gain, net=linear()), randn(7, 4)
    assert_close(dpfast.data_parallel(module, x, lanes(3)), module(x))
    assert_close(
        dpfast.data_parallel(module, None, lanes(3), -1, module_kwargs={"x": x, "gain": 2}), 2 * module(x).cpu()
    )


def test_keywords_may_have_any_name():
    model = wrap(Function(lambda _, **keywords: keywords), 2)
    x = randn(4)
    assert_close(model(method=x, changes=x, options=x), {"method": x, "changes": x, "options": x})
