import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpfast.plan import apportion, chunk_sizes, cut_by_cost, make_plan

CPU = torch.device("cpu")
WEIGHTS = st.lists(st.one_of(st.just(0), st.integers(1, 9), st.floats(0.01, 100)), min_size=1, max_size=4).filter(any)


@given(st.integers(1, 200), st.integers(1, 9))
def test_chunk_sizes_are_torchs(rows, parts):
    assert [size for size in chunk_sizes(rows, parts) if size] == [len(part) for part in torch.empty(rows).chunk(parts)]


@given(st.integers(0, 500), WEIGHTS)
def test_shares_are_within_one_row(rows, weights):
    sizes = apportion(rows, weights)
    assert sum(sizes) == rows
    for size, weight in zip(sizes, weights, strict=True):
        assert abs(size - rows * weight / sum(weights)) < 1
        assert weight or not size


@given(st.integers(1, 500), st.one_of(st.none(), WEIGHTS), st.one_of(st.none(), st.integers(1, 7)))
def test_a_plan_covers_the_rows_in_order_and_its_weights_repeat_it(rows, weights, micro_batch):
    devices = [CPU] * len(weights or range(3))
    plan = make_plan(devices, rows, weights, micro_batch=micro_batch)
    assert [row for shard in plan.shards for row in range(rows)[shard.rows]] == list(range(rows))
    assert all(0 < shard.size <= (micro_batch or rows) for shard in plan.shards)
    assert make_plan(devices, rows, plan.shares).sizes == plan.sizes


def heaviest(costs, weights, sizes):
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    loads = [(sum(costs[a:b]), b - a, weight) for (a, b), weight in zip(bounds, weights, strict=True)]
    return max(cost / weight if weight else (float("inf") if rows else 0) for cost, rows, weight in loads)


@given(st.lists(st.integers(0, 12).map(lambda n: 2**n - 1), min_size=1, max_size=9), WEIGHTS)
def test_no_other_cut_has_a_lighter_heaviest_lane(costs, weights):
    sizes = cut_by_cost(costs, weights)
    cuts = itertools.combinations_with_replacement(range(len(costs) + 1), len(weights) - 1)
    others = [[b - a for a, b in itertools.pairwise([0, *cut, len(costs)])] for cut in cuts]
    assert sum(sizes) == len(costs)
    assert heaviest(costs, weights, sizes) == pytest.approx(min(heaviest(costs, weights, other) for other in others))
