"""A check's runs all start from the same Python state, and leave it as it was."""

import types

import torch
from torch import nn

import dpfast
from tests.oracle import HOME, randn, wrap

CALLS = 0


class Counting(nn.Linear):
    """Its result depends on counts that it keeps outside its own attributes."""

    def forward(self, x):
        global CALLS
        CALLS += 1
        self.helper.inner.calls += 1
        self.deep[0][0][0][0].append(0)
        self.large[-1].append(0)
        return super().forward(x) * (CALLS + self.helper.inner.calls + len(self.deep[0][0][0][0]))


def test_helper_objects_globals_and_deep_containers_stay_as_they_were():
    module, seen = Counting(4, 4, dtype=torch.float64, device=HOME), []
    module.helper, module.deep = types.SimpleNamespace(inner=types.SimpleNamespace(calls=0)), [[([[]],)]]
    module.large = [[] for _ in range(5000)]
    module.register_forward_hook(lambda *_: seen.append(0))
    result = dpfast.check(wrap(module, 2), randn(4, 4))
    assert result.ok, result
    assert (CALLS, module.helper.inner.calls, module.deep, seen) == (0, 0, [[([[]],)]], [])
    assert not any(module.large)
