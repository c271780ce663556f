"""A forward that asks `mask.any()` is checked op by op only until its numbers and answers have been seen together."""

import pytest
import torch

from dpfast.watch.path import Trail
from tests.oracle import HOME, randn
from tests.watch.trials import build, compare


def masked(flags):
    """For `args`: in each call, the rows that have these numbers are flagged."""
    return lambda call: (randn(8, 3), torch.isin(torch.arange(8), torch.tensor(flags[call]).long()).to(HOME))


def test_the_path_after_a_known_answer_is_not_checked_again(monkeypatch):
    def forward(net, x, mask):
        if mask.any():
            x = x * 2
        return net.lin(x).sin().cos()

    def step(self, site, *rest, real=Trail.step):
        names[-1].append(site[0].__name__)
        return real(self, site, *rest)

    names = []
    monkeypatch.setattr(Trail, "step", step)
    flags = [[0, 2, 4, 6]] * 3 + [[]] * 3 + [[0, 2, 4, 6], []]
    report = compare(lambda: build(forward), masked(flags), len(flags), before=lambda *_: names.append([]))
    assert report.ran_once == {}
    assert ["cos" in own for own in names[len(flags) :]] == [True, True, False, True, True, False, False, False]


@pytest.mark.parametrize("late", [[0], [7]], ids=["the first lane's", "the last lane's"])
def test_a_new_answer_may_lead_to_mixing(late):
    def forward(net, x, mask):
        if not mask.all() and mask.any():
            x = x - x.mean(0)
        return net.lin(x)

    flags = [[]] * 5 + [late, []]
    assert list(compare(lambda: build(forward), masked(flags), len(flags)).ran_once.values()) == [2]
