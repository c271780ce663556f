"""Trains a small model for a few steps, bare and wrapped, and compares all that the calls give and leave behind."""

import contextlib
import copy
import numbers
import random
import re
import types

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from dpfast.call.subtrees import CleanSubtrees
from dpfast.once import subtrees
from tests.oracle import EXACT, HOME, Function, randn, wrap

Box = types.SimpleNamespace
_TORCHS = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs", "_flat_weights_names"} - {"training"}


def table(*shape):
    """Values that need no seed."""
    return torch.arange(1, 1 + int(np.prod(shape)), dtype=torch.float64).square().sin().view(shape)


def integers(*values):
    return torch.tensor(values, device=HOME)


def rows(*shape):
    """For `args`: one tensor of this shape in each call."""
    return lambda _: (randn(*shape),)


def pairs(_):
    return randn(8, 3), randn(8, 3)


def labelled(_):
    return randn(8, 3), torch.randint(5, (8,)).to(HOME)


def padded(_):
    return randn(8, 6, 3), integers(4, 6, 5, 5, 4, 3, 2, 2)


def switched(off, on, at=2):
    """For `args`: rows, and a value that changes in a later call."""
    return lambda call: (randn(8, 3), on if call >= at else off)


def setting(name, value, at=2):
    """For `before`: the user sets a dotted attribute before a later call."""

    def before(net, call):
        if call == at:
            owner, _, last = name.rpartition(".")
            setattr(net.get_submodule(owner), last, value)

    return before


def build(forward, **attributes):
    """A module with `lin`, from 3 features to 5, and copies of these attributes. Tensors become buffers."""
    torch.manual_seed(0)
    net = Function(forward, lin=nn.Linear(3, 5))
    for name, value in copy.deepcopy(attributes).items():
        net.register_buffer(name, value) if type(value) is Tensor else setattr(net, name, value)
    for layer in net.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    return net.double().to(HOME)


def leaves(value, path):
    """Each tensor, number and string in it, by its path."""
    if isinstance(value, np.ndarray):
        return {path: torch.tensor(value)}
    if isinstance(value, (Tensor, numbers.Number, str)):
        return {path: value}
    if isinstance(value, dict):
        members = [(key if isinstance(key, (str, int)) else type(key).__name__, own) for key, own in value.items()]
    elif hasattr(value, "__len__") and hasattr(value, "__iter__") and not isinstance(value, nn.Module):
        members = enumerate(value)
    else:
        members = () if callable(value) else getattr(value, "__dict__", {}).items()
    return {name: leaf for key, member in members for name, leaf in leaves(member, f"{path}.{key}").items()}


def state_of(net):
    found = dict(net.named_parameters()) | dict(net.named_buffers())
    found |= {f"{name}.grad": own.grad for name, own in net.named_parameters() if own.grad is not None}
    for name, layer in net.named_modules():
        found |= leaves({key: value for key, value in vars(layer).items() if key not in _TORCHS}, name)
    return found


def frozen(values):
    """Copies for `assert_close`, which takes no strings."""
    return {
        name: own.detach().to_dense().cpu().clone()
        if isinstance(own, Tensor)
        else list(own.encode())
        if isinstance(own, str)
        else own
        for name, own in values.items()
    }


def train(net, model, args, calls, before=None, reduce=torch.mean, wanted=None):
    """What each step gave and left. `reduce` makes one number of a loss that has come back once for each lane."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    records = []
    for call, given in enumerate([args(call) for call in range(calls)]):
        if before:
            before(net, call)
        outputs = leaves(model(*given), "output")
        for name, own in outputs.items() if wanted else ():
            if getattr(wanted[call].get(name), "ndim", None) == 0 and getattr(own, "ndim", None) == 1:
                outputs[name] = reduce(own)
        ends = [own for own in outputs.values() if isinstance(own, Tensor) and own.requires_grad]
        if ends:  # each place has its own weight, so that rows in another order change the gradients
            sum((own * table(*own.shape).to(own)).sum().to(HOME) for own in ends).backward()
        records.append(frozen(outputs | state_of(net) | leaves(given, "argument")))
        with torch.no_grad():
            for weight in net.parameters():
                weight -= 0 if weight.grad is None else 0.05 * weight.grad.to_dense().clamp(-1, 1)
        net.zero_grad()
    return records


def compare(make, args, calls=2, before=None, reduce=torch.mean, lanes=4, **options):
    """Assert that the wrapper gives one device's results with its work spread, and return its report."""
    bare = make()
    wanted = train(bare, bare, args, calls, before)
    net = make()
    model = wrap(net, lanes, **options)
    assert_close(train(net, model, args, calls, before, reduce, wanted), wanted, **EXACT, equal_nan=True)
    report = model.report()
    assert [finding for finding in map(str, report.findings) if " alone" in finding] == []
    return report


@contextlib.contextmanager
def offers():
    """Within it, even one layer is offered to replicas. It lists how many parameters each has that they have run."""
    ran, offer = [], CleanSubtrees.offer

    def noting(self, request, record, around, modules, *rest):
        if type(result := offer(self, request, record, around, modules, *rest)) is not subtrees.Inline:
            ran.append(len(list(nn.ModuleList(modules).parameters())))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subtrees, "LEAST_WEIGHTS", 1)
        patch.setattr(CleanSubtrees, "offer", noting)
        yield ran


def like_one_device(once=None, args=None, calls=2, setup=None, before=None, reduce=torch.mean, options=None, **state):
    """Make a test of a function that is the forward of `build(**state)`.

    Args:
        once: A pattern for why calls run once, or False if none may.
        args: Gives a call's arguments from its number.
        setup: Is called with each new module.
        before: Is called with the module and the call's number, before each call.
    """

    def decorate(forward):
        def make():
            net = build(forward, **state)
            if setup:
                setup(net)
            return net

        def test():
            reasons = compare(make, args or rows(8, 3), calls, before, reduce, **options or {}).ran_once
            if once is not None:
                assert any(re.search(once, reason) for reason in reasons) if once else not reasons, reasons

        return test

    return decorate
