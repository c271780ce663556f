import pytest
import torch

from dpfast.sharded import map_shards, placement
from tests.machine import lanes
from tests.sharded.making import HOME, compare, randn, shard


def test_full_size_tensors_are_cut_and_others_shared():
    def fn(x, y, weight):
        return map_shards(lambda x, more, n: ((x - more["y"]) @ more["w"]) ** n, x, {"y": y, "w": weight}, 2)

    assert compare(fn, randn(8, 3), randn(8, 3), randn(3, 5)) == []


def test_it_runs_on_each_shards_device_and_keeps_the_structure():
    seen = []

    def fn(x):
        seen.append((type(x), len(x), torch.empty(0, device=HOME.type).device))
        return {"flat": x.flatten(), "pair": (x.T, x.max(1))}

    x = randn(8, 3)
    result = map_shards(fn, shard(x))
    assert seen == [(torch.Tensor, rows, lanes(4)[i]) for i, rows in ((0, 3), (1, 1), (3, 4))]
    assert placement(result["flat"]).sizes == (9, 3, 12)
    assert placement(result["pair"][0]).dim == 1
    assert torch.equal(result["flat"], x.flatten())
    assert torch.equal(result["pair"][0], x.T)
    assert torch.equal(result["pair"][1].indices, x.argmax(1))


def test_a_plain_or_joined_tensor_is_simply_passed():
    x = randn(8, 3)
    joined = shard(x)
    joined.full()
    assert map_shards(len, x) == map_shards(len, joined) == 8


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (torch.sum, ValueError, "must keep the rows"),
        (lambda x: x.sum(0), ValueError, r"shapes \[\[3\], \[3\], \[3\]\] for shards of \[3, 1, 4\]"),
        (len, TypeError, "must return dense tensors"),
        (lambda x: x.mul_(2), RuntimeError, "in place"),
    ],
)
def test_a_function_that_is_not_row_wise_is_refused(fn, error, words):
    with pytest.raises(error, match=words):
        map_shards(fn, shard(randn(8, 3)))


@pytest.mark.cuda
def test_an_argument_on_another_device_is_refused():
    with pytest.raises(ValueError, match="Pass dense tensors on cuda:0"):
        map_shards(torch.add, shard(randn(8, 3)), torch.zeros(8, 3))
