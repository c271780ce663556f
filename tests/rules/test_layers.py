"""Forward and backward of whole layers, with each op on shards."""

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from dpfast.rules import Cut
from tests import machine, vgpu
from tests.rules.layers import CASES, KERNELS
from tests.rules.shards import Shards, joined, split

SIZES = [3, 2, 1]
HOME = machine.lanes(1)[0]


def arguments(case, device):
    made = case.make(sum(SIZES) * case.outer)
    return [tensor.to(device).requires_grad_(tensor.is_floating_point()) for tensor in made]


def in_this_release(case):
    newer = {"_fused_rms_norm", "_fused_rms_norm_backward", "_use_miopen_ctc_loss.Tensor"}
    return {*case.entries.split()} - (newer if torch.__version__ < "2.14" else set())


def run(function, given, cuts, mode):
    """The results and the gradients, with rows on `cuts`."""
    with mode:
        for tensor, cut in zip(given, cuts, strict=False):
            mode.mark(tensor, cut)
        torch.manual_seed(1)
        results = [result for result in tree_leaves(function(*given)) if isinstance(result, Tensor)]
        losses = [result.sin().sum() for result in results if result.requires_grad]
        leaves = [tensor for tensor in given if tensor.requires_grad]
        return results, torch.autograd.grad(losses, leaves, allow_unused=True) if losses else ()


def shard_by_shard(function, cuts):
    def call(*given):
        shards = zip(*(split(tensor, cut, SIZES) for tensor, cut in zip(given, cuts, strict=False)), strict=True)
        return joined([function(*parts, *given[len(cuts) :]) for parts in shards], cuts[0], SIZES)

    return call


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.virtual] * (case.on == "gpu")) for name, case in CASES.items()]
)
def test_a_layer_stays_on_shards_and_gives_the_same_numbers(name):
    case = CASES[name]
    if case.on == "gpu":
        vgpu.enforce("attention")
    given, cuts = arguments(case, HOME if case.on == "gpu" else "cpu"), [Cut(axis, case.outer) for axis in case.axes]
    reference = shard_by_shard(case.function, cuts) if case.by_shard else case.function
    wanted, mode = run(reference, given, [], Shards(SIZES, KERNELS)), Shards(SIZES, KERNELS)
    torch.testing.assert_close(run(case.function, given, cuts, mode), wanted, rtol=1e-4, atol=1e-4)  # of float32 sums
    assert mode.mixed == []
    assert mode.tried >= in_this_release(case)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.on == "both" or "efficient" in name])
def test_a_gpus_op_has_the_whole_batchs_shapes_on_fake_tensors(name):
    """Here torch's own description of each op takes the place of our stand-ins. It has none of the RNN's backward."""
    case, mode = CASES[name], Shards(SIZES)
    with FakeTensorMode(), torch.set_grad_enabled("_cudnn_rnn" not in case.entries):
        given = arguments(case, HOME)
        found = run(case.function, given, [Cut(axis, case.outer) for axis in case.axes], mode)
        wanted = run(case.function, given, [], Shards(SIZES))
    assert [getattr(t, "shape", None) for t in tree_leaves(found)] == [
        getattr(t, "shape", None) for t in tree_leaves(wanted)
    ]
    assert mode.mixed == []
    assert mode.tried >= in_this_release(case) - {"_cudnn_rnn_backward"}
