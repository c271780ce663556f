"""`ShardedOptimizer.state` acts as the plain optimizer's, and no error or Ctrl-C leaves it unfit to save or to step."""

import collections
import contextlib
import copy
import functools
import gc
import itertools
import sys

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from dpfast import ShardedOptimizer
from dpfast import optimizer as sharding
from tests import vgpu
from tests.machine import lanes
from tests.optimizer.test_optimizer import HOME, MIB, assert_same, pair, parameters, train


def rebind(optimizer, param):
    optimizer.state[param]["exp_avg"].data = torch.ones_like(param)


def prune(optimizer, param):
    """As Gaussian splatting does, with a new parameter of fewer rows."""
    state = optimizer.state.get(param)
    state.update({name: state[name][:20].clone() for name in ("exp_avg", "exp_avg_sq")})
    del optimizer.state[param]
    optimizer.param_groups[0]["params"][0] = new = nn.Parameter(param.detach()[:20].clone())
    optimizer.state[new] = state


def shrink(optimizer, param):
    param.data, param.grad = param.data[:20].clone(), None
    for name in ("exp_avg", "exp_avg_sq"):
        optimizer.state[param][name] = optimizer.state[param][name][:20].clone()


def offload(optimizer, _):
    for device in ("cpu", HOME):
        for state in optimizer.state.values():
            state.update({name: state[name].to(device) for name in ("exp_avg", "exp_avg_sq")})


def assign_and_hold(optimizer, param):
    optimizer.state = own = collections.defaultdict(dict)
    return lambda: own[param]["exp_avg"]


def own_dict(optimizer, param):
    optimizer.state[param] = own = {}
    return lambda: own["exp_avg"]


def own_tensor(optimizer, param):
    optimizer.state[param]["exp_avg"] = own = torch.ones_like(param)
    return lambda: own


def holding(get, use=lambda held: held):
    return lambda optimizer, param: functools.partial(use, get(optimizer.state[param]))


# What returns a function keeps a reference, and that function is written to after later steps.
USES = {
    "assign": lambda o, p: o.state[p].update(exp_avg=torch.zeros_like(p)),
    "in place": lambda o, p: o.state[p]["exp_avg"].mul_(3),
    "a mask": lambda o, p: o.state[p]["exp_avg_sq"].masked_fill_(p > 0, 1),
    "data": lambda o, p: o.state[p]["exp_avg"].data[3].zero_(),
    "the counter": lambda o, p: o.state[p]["step"].add_(5),
    "all of them": lambda o, p: [state["exp_avg"].zero_() for state in o.state.values()],
    "from another": lambda o, p: o.state[p]["exp_avg"].add_(o.state[o.param_groups[0]["params"][3]]["exp_avg"].sum()),
    "a key of one's own": lambda o, p: o.state[p].update(old=p.detach().clone(), count=3),
    "clear one": lambda o, p: o.state[p].clear(),
    "replace one": lambda o, p: o.state.update({p: {}}),
    "pop": lambda o, p: o.state.pop(p),
    "clear": lambda o, p: o.state.clear(),
    "a new dict": lambda o, p: setattr(o, "state", collections.defaultdict(dict)),
    "__setstate__": lambda o, p: o.__setstate__({"state": collections.defaultdict(dict)}),
    "a copy": lambda o, p: setattr(o, "state", copy.copy(o.state)),
    "in a hook": lambda o, p: o.register_state_dict_pre_hook(lambda o: o.state[p]["exp_avg"].neg_()),
    "hold the dict": holding(lambda state: state, lambda state: state["exp_avg"]),
    "hold a tensor": holding(lambda state: state["exp_avg"]),
    "hold a view": holding(lambda state: state["exp_avg"][5:]),
    "hold an alias": holding(lambda state: state["exp_avg"].detach()),
    "hold the counter": holding(lambda state: state["step"]),
} | {use.__name__: use for use in (rebind, prune, shrink, offload, assign_and_hold, own_dict, own_tensor)}


@pytest.mark.parametrize("use", USES)
def test_each_use_of_the_state_acts_as_on_the_plain_optimizer(use):
    optimizers, seen = pair(optim.Adam, make=lambda: parameters()[:4], lr=0.1), []
    for optimizer in optimizers:
        held = USES[use](optimizer, train(optimizer, range(1))[0])
        held = held if callable(held) else None
        train(optimizer, range(1, 3))
        if held:
            seen.append(held().mul_(2).clone())
        del held
        train(optimizer, [0])
    assert not any(map(optimizers[0].state.is_joined, optimizers[0].param_groups[0]["params"]))
    assert_same(*optimizers)
    assert_close(seen[:1], seen[1:])


@pytest.mark.parametrize(
    ("cls", "options"),
    [(optim.SGD, {}), (optim.Adagrad, {}), (optim.NAdam, {}), (optim.ASGD, {}), (optim.AdamW, {"fused": True})],
)
@pytest.mark.parametrize("devices", [lanes(3), ["cpu"] * 2], ids=["lanes", "host"])
def test_reading_gives_the_plain_optimizers_keys_and_values(cls, options, devices):
    optimizers = pair(cls, devices, lr=0.1, **options)
    for steps in (range(0), range(1), range(1, 3)):
        views = []
        for optimizer in optimizers:
            params, state = train(optimizer, steps), optimizer.state
            with torch.inference_mode():
                known = [param in state for param in params]
                views.append((len(state), known, [copy.deepcopy(state.get(param, {})) for param in params]))
                moments = [value for _, own in state.items() for value in own.values() if value.ndim]
                assert {value.device for value in moments} <= {HOME}
                del moments
        assert_close(*views, check_device=False)
    assert_same(*optimizers)


@pytest.mark.virtual
def test_a_loop_over_the_state_does_not_pile_it_up():
    params = [nn.Parameter(torch.zeros(MIB // 16, device=HOME)) for _ in range(12)]
    optimizer = ShardedOptimizer(params, optim.Adam, devices=lanes(4)[1:])
    train(optimizer, range(1))
    gc.collect()
    before = torch.cuda.memory_allocated(HOME)
    with vgpu.trace() as trace:
        for state in optimizer.state.values():
            state["exp_avg"].zero_()
    assert trace.peak_bytes[0] - before <= 1.5 * MIB  # of 6
    del state
    optimizer.step()
    assert torch.cuda.memory_allocated(HOME) == before


def thread_state():
    own = [torch.cuda.current_device(), *map(torch.cuda.current_stream, lanes(3))] if HOME.type == "cuda" else []
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), own


def interrupted(action, point):
    """Whether `action` entered more than `point` functions, the next of which got a Ctrl-C."""
    entries, before = itertools.count(), thread_state()

    def interrupt(frame, *_):
        if not frame.f_code.co_flags & 0x20 and next(entries) == point:  # a generator that is closed would swallow it
            raise KeyboardInterrupt

    try:
        sys.settrace(interrupt)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    assert thread_state() == before  # now that the error's frames are freed
    return next(entries) > point


def assert_resumes_as_it_goes_on(optimizer):
    """The plain optimizer, given what this one saves, takes the same next step."""
    (params,) = (group["params"] for group in optimizer.param_groups)
    plain = optimizer.optimizer_class([nn.Parameter(param.detach().clone()) for param in params])
    plain.load_state_dict(optimizer.state_dict())
    for param, twin in zip(params, plain.param_groups[0]["params"], strict=True):
        twin.grad = param.grad.clone()
    optimizer.step()
    plain.step()
    assert_same(optimizer, plain)


def small(steps):
    param = nn.Parameter(torch.linspace(-1, 1, 768, dtype=torch.float64, device=HOME))
    param.grad = param.detach().cos()
    optimizer = ShardedOptimizer([param], optim.Adam, devices=lanes(3), lr=0.1)
    for _ in range(steps):
        optimizer.step()
    return optimizer, param


STRIDES = [211, pytest.param(7, marks=pytest.mark.long)]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("stride", STRIDES)
def test_ctrl_c_anywhere_in_a_step(steps, stride, monkeypatch):
    monkeypatch.setattr(sharding, "ROUND_BYTES", 1024)
    small(2)  # the schedules are made once
    for point in itertools.count(0, stride):
        optimizer, _ = small(steps)
        if not interrupted(optimizer.step, point):
            break
        assert_resumes_as_it_goes_on(optimizer)
    assert point > 4 * stride


@pytest.mark.parametrize("action", ["save", "load", "read"])
@pytest.mark.parametrize("stride", [67, pytest.param(3, marks=pytest.mark.long)])
def test_ctrl_c_while_the_state_moves_leaves_the_old_or_the_new(action, stride):
    old, new = (small(steps)[0].state_dict() for steps in (1, 2))
    new["param_groups"][0]["lr"] = 0.5
    for point in itertools.count(0, stride):
        optimizer, param = small(1)
        run = {
            "save": optimizer.state_dict,
            "load": lambda: optimizer.load_state_dict(new),  # noqa: B023 - called in this round
            "read": lambda: optimizer.state[param],  # noqa: B023
        }
        if not interrupted(run[action], point):
            break
        assert_close(optimizer.state_dict()["state"], (new if optimizer.param_groups[0]["lr"] == 0.5 else old)["state"])
        assert_resumes_as_it_goes_on(optimizer)
        optimizer.load_state_dict(old)
        assert_close(optimizer.state_dict()["state"], old["state"])
    assert point > stride


class Full(TorchDispatchMode):
    """The allocation with this number fails."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.left -= (allocates := not op.is_view and not op._schema.is_mutable and op.namespace == "aten")
        if allocates and self.left == -1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return op(*args, **kwargs or {})


@pytest.mark.long
@pytest.mark.parametrize("action", ["first step", "step", "save", "load", "read"])
def test_running_out_of_memory_at_each_allocation(action, monkeypatch):
    monkeypatch.setattr(sharding, "ROUND_BYTES", 1024)
    other = small(2)[0].state_dict()
    for number in itertools.count():
        optimizer, param = small(int(action != "first step"))
        run = {
            "save": optimizer.state_dict,
            "load": functools.partial(optimizer.load_state_dict, other),
            "read": functools.partial(optimizer.state.get, param),
        }.get(action, optimizer.step)
        before = thread_state()
        with contextlib.suppress(torch.OutOfMemoryError), Full(number) as full:
            run()
        assert thread_state() == before
        assert_resumes_as_it_goes_on(optimizer)
        if full.left >= 0:
            break
    assert number > 2


@pytest.mark.virtual
@pytest.mark.parametrize(("steps", "room"), [(0, 0), (0, 2), (0, 4), (1, 0)])
def test_running_out_of_memory_in_a_step(steps, room):
    """The second owner has `room` MiB, and each of its tensors takes one."""
    param = nn.Parameter(torch.zeros(MIB // 2, device=HOME))
    param.grad = torch.ones_like(param)
    optimizer = ShardedOptimizer([param], optim.Adam, devices=lanes(2))
    for _ in range(steps):
        optimizer.step()
    gc.collect()
    torch.cuda.empty_cache()
    vgpu.set_memory([8 * vgpu.GIB, torch.cuda.memory_reserved(1)])
    filling = []
    with contextlib.suppress(torch.OutOfMemoryError):  # what earlier tests have left free in the allocator's blocks
        while True:
            filling.append(torch.empty(MIB, dtype=torch.uint8, device=1))
    vgpu.set_memory([8 * vgpu.GIB, torch.cuda.memory_reserved(1) + room * MIB])
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    optimizer.state_dict()
    vgpu.reset()
    assert_resumes_as_it_goes_on(optimizer)
