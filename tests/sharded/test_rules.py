"""Every rule in the table against torch's own op samples, and every other op too."""

import functools
import itertools
import warnings

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from dpfast import sharded
from dpfast.sharded.table import RULES
from tests.sharded.making import HOME, compare, randn, shard, uneven, weighted_sum

SAMPLES = 4
NAMES = sorted(
    {getattr(key, "overloadpacket", key).__name__ for key in RULES if callable(key)}
    - {"slice_backward", "select_backward", "_is_all_true", "_is_any_true"}  # see chains, distributions, anomalies
    - {"__setitem__", "new_empty_strided"}  # see test_writes.py
)
# Names that torch's samples know by another, and operators that only autograd calls.
ALIASES = {"_threshold": "threshold", "log_sigmoid": "logsigmoid", "_to_copy": "to", "__rtruediv__": "__rdiv__"}
UNSAMPLED = {
    "__add__": lambda x, y: x.__add__(y),
    "__sub__": lambda x, y: x.__sub__(y),
    "__mul__": lambda x, y: x.__mul__(y),
    "__truediv__": lambda x, y: x.__truediv__(y),
    "__floordiv__": lambda x, y: x.detach().__floordiv__(y.detach()),
    "__rfloordiv__": lambda x, y: 3 // x.detach(),
    "__mod__": lambda x, y: x.__mod__(2),
    "__eq__": lambda x, y: x == y,
    "__ne__": lambda x, y: x != y,
    "__lt__": lambda x, y: x < y,
    "__le__": lambda x, y: x <= y,
    "__gt__": lambda x, y: x > y,
    "__ge__": lambda x, y: x >= y,
    "__and__": lambda x, y: (x > 0) & (y > 0),
    "__or__": lambda x, y: (x > 0) | (y > 0),
    "__xor__": lambda x, y: (x > 0) ^ (y > 0),
    "__invert__": lambda x, y: ~(x > 0),
    "__getitem__": lambda x, y: x[y[:, 0] > 0],  # none of its samples is a mask over the rows
    "__matmul__": lambda x, y: x.__matmul__(y[:3]),
    "instance_norm": lambda x, y: F.instance_norm(x[:, None], weight=y[0, :1]),
    "istft": lambda x, y: torch.istft(torch.polar(x, y)[..., None].expand(-1, -1, 5), 4, window=y[:4, 0].exp()),
    "pixel_shuffle": lambda x, y: F.pixel_shuffle(x[:, None, None].expand(-1, 4, -1, -1), 2),
    "pixel_unshuffle": lambda x, y: F.pixel_unshuffle(x[:, None, None].expand(-1, -1, 3, -1), 3),
    "to": lambda x, y: y.float().to(x),
    "type_as": lambda x, y: y.float().type_as(x) * x,
    "not_equal": lambda x, y: x.not_equal(y),
    "negative": lambda x, y: torch.negative(x),
}


@functools.cache
def op_infos():
    # Importing torch's test suite forbids setting backend flags, for the whole process.
    with torch.backends.__allow_nonbracketed_mutation(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def infos_for(name):
    name = ALIASES.get(name, name).removeprefix("special_").removeprefix("linalg_").replace("fft_", "fft.")
    spellings = {name, f"nn.functional.{name}", f"special.{name}", f"linalg.{name}"}
    return [info for info in op_infos() if spellings & {info.name, *(alias.name for alias in info.aliases)}]


def samples(info):
    dtype = next((d for d in (torch.float64, torch.int64, torch.float32) if d in info.supported_dtypes("cpu")), None)
    if dtype is None:
        return
    # `sample_inputs` would inspect the stack and seed every device, which takes longer than the ops.
    for sample in info.sample_inputs_func(info, "cpu", dtype, info.supports_autograd and dtype.is_floating_point):
        first = sample.input[0] if isinstance(sample.input, (list, tuple)) and sample.input else sample.input
        if isinstance(first, torch.Tensor) and first.layout == torch.strided and first.numel() > 1:
            yield from ((sample, first, dim) for dim in range(first.ndim) if first.shape[dim] > 1)


def agrees(info, sample, first, dim):
    """Compare one sample, with its first tensor sharded on `dim`. Returns whether it ran without a join.

    None if torch itself cannot run the sample on this device.
    """
    joins, outcomes = [], []
    for prepare in (torch.clone, lambda tensor: shard(tensor, uneven(tensor.shape[dim]), dim, joins)):
        leaves = []

        def move(tensor, prepare=prepare, leaves=leaves):
            moved = tensor.detach().to(HOME, copy=True).requires_grad_(tensor.requires_grad)
            leaves += [moved] if tensor.requires_grad else []
            return prepare(moved) if tensor is first else moved

        given, args, kwargs = tree_map_only(torch.Tensor, move, (sample.input, sample.args, sample.kwargs))
        try:
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                generator.manual_seed(0)
            results = tree_leaves(info.op(given, *args, **kwargs))
            tracked = [r.real for r in results if torch.is_tensor(r) and r.requires_grad and r.layout == torch.strided]
            grads = torch.autograd.grad(sum(map(weighted_sum, tracked)), leaves, allow_unused=True) if tracked else ()
        except Exception:
            if prepare is torch.clone:
                return None
            raise
        stayed = not joins
        outcomes.append(tree_map_only(torch.Tensor, sharded.plain, (results, grads)))
    if "empty" in info.name:
        outcomes = tree_map_only(torch.Tensor, torch.zeros_like, outcomes)
    torch.testing.assert_close(outcomes[1], outcomes[0], equal_nan=True, msg=lambda text: f"{sample} on {dim}: {text}")
    return stayed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_rule_agrees_with_torch_and_keeps_the_shards(name):
    if name in UNSAMPLED:
        assert compare(UNSAMPLED[name], randn(8, 3), randn(8, 3)) == []
        return
    infos, stayed = infos_for(name), 0
    assert infos, f"torch has no samples for {name}: add a case to UNSAMPLED"
    for info in infos:
        cases = list(itertools.islice(samples(info), 200))
        step = max(1, len(cases) // SAMPLES) | 1  # odd, so that it does not always land on one axis
        stayed += sum(bool(agrees(info, *case)) for case in cases[::step])
        stayed = stayed or any(agrees(info, *case) for case in cases)
    assert stayed, "every sample joined, so the rule never ran"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_any_other_op_is_right():
    tried, compared = set(), set()
    for info in op_infos():
        if info.name.startswith("jiterator"):  # these compile kernels, and are no operators
            continue
        for case in [case for case in itertools.islice(samples(info), 15) if case[1].numel() < 2000][::3]:
            tried.add(info.name)
            try:
                if agrees(info, *case) is not None:
                    compared.add(info.name)
            except Exception as error:
                raise AssertionError(f"{info.name} differs from torch") from error
    assert len(compared) > max(450, 0.95 * len(tried)), f"torch could run no sample of {sorted(tried - compared)}"


STAYING = {
    "shifted logits": lambda x: x[:, :-1].reshape(-1, 6),
    "last token": lambda x: x[:, -1].softmax(-1),
    "some rows": lambda x: x[1:7:2] * 2,
    "one row": lambda x: x[5].exp(),
    "one row's token": lambda x: x[-1, 2].exp(),
    "columns": lambda x: x[:, [3, 0, 3], 1:] * x[:, 2, None, torch.tensor([5, 1, 1, 0, 2], device=HOME)],
    "masked rows": lambda x: x[x[:, 0, 0] > 0, 1:],
    "no rows": lambda x: x[x[:, 0, 0] > 99].sum() + x,
    "each row's label": lambda x: x[torch.arange(len(x)), x[..., 0].argmax(1)],
    "a named tuple": lambda x: torch.cat(x.detach().max(2), 1),
    "halves": lambda x: sum(half.square().sum(0) for half in x.chunk(2)),
    "split heads": lambda x: torch.mul(*x.chunk(2, -1)),
    "unbind": lambda x: torch.stack(x.unbind(1)[::-1], -1),
    "transposed": lambda x: x.permute(2, 0, 1).contiguous().flatten(1).log_softmax(0),
    "expanded": lambda x: x[:, None].expand(-1, 2, -1, -1) + 1,
    "casts": lambda x: x.float().to(torch.float64).type(torch.float32).type_as(x),
    "used twice": lambda x: x * x.sigmoid() + x,
    "normalised": lambda x: (x - x.mean()) / x.square().mean((0, 1), keepdim=True).sqrt(),
    "numpy's names": lambda x: x.sum(axis=0, keepdims=True) + x.mean(axis=1, keepdims=True),
    "upsampled": lambda x: F.interpolate(x.view(8, 1, 4, 6), scale_factor=2, mode="bilinear"),
    "accuracy": lambda x: (x.argmax(-1) == x.topk(2).indices[..., 0]).double().mean(),
    "range": lambda x: x.detach().max() - x.detach().amin((0, 2)) + x.isnan().any(),
    "differences of rows": lambda x: x[1:] - x[:-1],
    "rows put together": lambda x: torch.cat([x, torch.ones(8, 4, 6).to(x), x[2:].float()]).sin(),
    "and split again": lambda x: torch.mul(*torch.cat([x, x.exp(), x * x]).tanh().split(8)[::2]),
    "and sliced again": lambda x: torch.cat([x, x.exp()]).tanh()[8:] * x,
    "Gram matrices": lambda x: x @ x.mT + torch.bmm(x, x.transpose(1, 2)),
    "a spectrum's parts": lambda x: (z := torch.fft.rfft2(x).mT).real ** 2 + z.imag,
    "pairs as complex numbers": lambda x: torch.fft.ifft(torch.view_as_complex(x.view(8, 4, 3, 2))).abs(),
    "to the CPU": lambda x: x.detach().cpu(),
    "factories": lambda x: torch.ones_like(x) + x.new_ones(6) + torch.rand_like(x).floor(),
}


@pytest.mark.parametrize("sizes", [(3, 1, 0, 4), (1,) * 8])
@pytest.mark.parametrize("name", STAYING)
def test_forward_and_backward_stay_on_the_shards(name, sizes):
    assert compare(STAYING[name], randn(8, 4, 6), sizes=sizes) == []


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "silu", "hardtanh", "hardswish", "mish", "selu"])
def test_an_inplace_flag_writes_to_the_tensor(name):
    assert compare(lambda x: (getattr(F, name)(x, inplace=True), x)[1], randn(8, 3)) == []


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[torch.arange(8).flip(0), x.argmax(1)],
        lambda x: x[[7, 0]],
        lambda x: x[1:, [0, 2]],
        lambda x: x[:, True],
        lambda x: x[:, torch.tensor([0, 2])],
        lambda x: (x[:, torch.tensor(1)].zero_(), x)[1],
        lambda x: torch.ops.aten._to_copy.default(x, device=torch.device("cpu")),
    ],
)
def test_near_misses_of_a_rule_are_right(fn):
    compare(fn, randn(8, 3))


def test_time_major_rows_stay_until_a_reshape_mixes_them():
    x = randn(5, 8, 3)
    assert compare(lambda x: x[1:].transpose(0, 1).reshape(-1, 3).softmax(1), x, dim=1) == []
    assert compare(lambda x: x.view(-1, 3).softmax(1), x, dim=1) == [("softmax", x.nbytes)]


def test_operands_are_cut_or_shared_and_get_their_gradients():
    fn = lambda x, full, row, column, scalar: (x * full + row) * column / scalar  # noqa: E731
    assert compare(fn, randn(8, 3), randn(8, 3), randn(3), randn(8, 1), randn()) == []
    assert compare(lambda x, scalar: x * scalar, randn(8, 3), randn(device="cpu")) == []


def test_an_operand_with_other_cuts_is_cut_anew_and_one_on_another_axis_is_joined_alone():
    x, y, other = randn(8, 5), randn(8, 5), []
    assert compare(lambda x, y: x * shard(y, (4, 4), joins=other), x, y) == other == []
    assert compare(lambda x, y: x * shard(y, (2, 3), 1, other), x, y) == []
    assert ("mul", y.nbytes) in other


def test_ties_for_the_maximum_share_its_gradient_equally():
    x = torch.tensor([2.0, 2, 2, 0, 2, 1, 1, 1], dtype=torch.float64, device=HOME, requires_grad=True)
    assert compare(lambda x: x.max() + x.amax(0) + x.norm(torch.inf) - x.min(), x) == []


def test_half_sums_do_not_overflow_on_the_way_to_a_mean():
    x = torch.full((8, 1000), 100.0, dtype=torch.float16, device=HOME)
    assert shard(x).mean().item() == 100
    assert shard(x > 0).sum().item() == 8000


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + torch.zeros(7, 3, device=HOME),
        lambda x: x.sum(5),
        lambda x: x.sum((0, 0)),
        lambda x: x.long().mean(),
        lambda x: x.t().view(-1),
        lambda x: x[8],
        lambda x: torch.cat([x, x[1:]], 1),
        lambda x: x + "1",
        lambda x: 1 - (x > 0),
    ],
)
def test_a_bad_call_gets_torchs_own_error(fn):
    x = randn(8, 3)
    with pytest.raises((RuntimeError, IndexError, TypeError)) as expected:
        fn(x)
    with pytest.raises(expected.type) as actual:
        fn(shard(x))
    assert str(actual.value).replace("ShardedTensor", "Tensor") == str(expected.value)


@pytest.mark.cuda
def test_an_operand_on_the_wrong_device_is_refused():
    with pytest.raises(RuntimeError, match="same device"):
        shard(randn(8, 3)) + torch.zeros(8, 3)


def test_a_target_that_is_cast_like_an_output_is_cut_like_it():
    out, target = shard(randn(8, 3)), torch.randint(5, (3, 8), device=HOME).T
    cast = target.type_as(out)
    assert (sharded.placement(cast), cast.stride()) == (sharded.placement(out), target.double().stride())
    assert torch.equal(cast, target.double())
