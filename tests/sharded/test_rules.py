"""Torch's own op samples on a sharded tensor, forward and backward, and what must stay on the shards."""

import itertools
import random

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from dpfast import sharded
from dpfast.rules.table import RULES, entry_of
from tests import vgpu
from tests.machine import lanes
from tests.rules import layers
from tests.rules.test_samples import op_infos, recorded, trials
from tests.sharded.making import HOME, compare, randn, shard, uneven, weighted_sum

SAMPLES = 4
# Functions that must stay on the shards, whichever operators torch makes them of.
NAMES = """
    __radd__ __rand__ __rdiv__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__ abs absolute acos acosh
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d add addcdiv addcmul addmm all amax amin aminmax angle any argmax argmin argsort asin asinh
    atan atan2 atanh avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bilinear binary_cross_entropy
    binary_cross_entropy_with_logits bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat cdist ceil celu clamp
    clamp_max clamp_min clip clone complex concat concatenate conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d copysign cos cosh cosine_similarity count_nonzero cross_entropy cummax cummin cumprod cumsum
    diff digamma div divide einsum elu empty_like eq erf erfc erfinv exp exp2 expm1 fft.fft fft.fft2 fft.fftn
    fft.fftshift fft.hfft fft.hfft2 fft.hfftn fft.ifft fft.ifft2 fft.ifftn fft.ifftshift fft.ihfft fft.ihfft2
    fft.ihfftn fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn flip float_power floor floor_divide fmax
    fmin fmod frac full_like gather ge gelu glu greater greater_equal grid_sample group_norm gt hardshrink
    hardsigmoid hardswish hardtanh huber_loss hypot index_add index_select interpolate isclose isfinite isinf isnan
    isneginf isposinf kl_div kthvalue l1_loss layer_norm le leaky_relu lerp less less_equal lgamma linalg.inv
    linalg.matmul linalg.norm linalg.vector_norm linear log log10 log1p log2 log_softmax logaddexp logcumsumexp
    logical_and logical_not logical_or logical_xor logit logsigmoid logsumexp lt masked_fill matmul max max_pool1d
    max_pool2d max_pool3d maximum mean median min minimum mish mm mode mse_loss mul multi_margin_loss multiply mv
    nan_to_num nansum ne neg nll_loss norm normalize one_hot ones_like pad poisson_nll_loss polar pow prelu prod
    reciprocal relu relu6 remainder repeat rms_norm roll round rsqrt rsub scaled_dot_product_attention scatter
    scatter_add selu sgn sigmoid sign silu sin sinh smooth_l1_loss soft_margin_loss softmax softmin softplus
    softshrink softsign sort special.digamma special.entr special.erf special.erfc special.erfinv special.exp2
    special.expit special.expm1 special.log1p special.log_softmax special.logit special.logsumexp special.round
    special.softmax special.xlog1py special.xlogy sqrt square stack std std_mean stft sub subtract sum
    take_along_dim tan tanh tanhshrink threshold topk tril true_divide trunc unfold var var_mean where xlogy
    zeros_like
"""
# And those for which torch has no samples.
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
    "istft": lambda x, y: torch.istft(torch.polar(x, y)[..., None].repeat(1, 1, 5), 4, window=y[:4, 0].exp()),
    "pixel_shuffle": lambda x, y: F.pixel_shuffle(x[:, None, None].expand(-1, 4, -1, -1), 2),
    "pixel_unshuffle": lambda x, y: F.pixel_unshuffle(x[:, None, None].expand(-1, -1, 3, -1), 3),
    "to": lambda x, y: y.float().to(x),
    "type_as": lambda x, y: y.float().type_as(x) * x,
    "embedding": lambda x, y: F.embedding(x.argmax(1), y),
    "not_equal": lambda x, y: x.not_equal(y),
    "negative": lambda x, y: torch.negative(x),
}


def infos_for(name):
    spellings = {name, f"nn.functional.{name}"}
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
@pytest.mark.parametrize("name", [*NAMES.split(), *UNSAMPLED])
def test_a_function_agrees_with_torch_and_keeps_the_shards(name):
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
    tried, compared, wrong = set(), set(), []
    for info in op_infos():
        if info.name.startswith("jiterator"):  # these compile kernels, and are no operators
            continue
        for case in [case for case in itertools.islice(samples(info), 15) if case[1].numel() < 2000][::3]:
            tried.add(info.name)
            try:
                if agrees(info, *case) is not None:
                    compared.add(info.name)
            except Exception as error:  # noqa: BLE001 - all wrong ops are listed at once
                wrong.append(f"{info.name}: {error!r:.600}")
                break
    assert not wrong, "\n".join(wrong)
    assert len(compared) > max(450, 0.95 * len(tried)), f"torch could run no sample of {sorted(tried - compared)}"


def operator_agrees(op, given, leads, cut, sizes):
    """Compare one call of an operator, with `leads` sharded on `cut`. Returns whether it ran without a join."""
    joins, outcomes = [], []

    def sharded_copy(tensor):
        if all(tensor is not lead for lead in leads):
            return tensor.clone()
        rows = [size * tensor.shape[cut.axis] // (cut.outer * sum(sizes)) for size in sizes]
        blocks = tensor.unflatten(cut.axis, (cut.outer, -1))
        return shard(blocks, rows, cut.axis + 1, joins, ["cpu"] * len(rows)).flatten(cut.axis, cut.axis + 1)

    for copy in (torch.clone, sharded_copy):
        torch.default_generator.manual_seed(0)
        results = op(**tree_map_only(torch.Tensor, copy, given))
        stayed = not joins
        outcomes.append(tree_map_only(torch.Tensor, torch.zeros_like if "empty" in str(op) else sharded.plain, results))
    torch.testing.assert_close(outcomes[1], outcomes[0], equal_nan=True)
    return stayed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_each_rule_serves_a_sharded_tensor():
    wrong, served, dice = [], set(), random.Random(0)
    for op, forms in recorded(random.Random(0).sample(op_infos(), 50), samples=3).items():
        cases = [case for given in forms.values() for case in trials(given)]
        name = RULES[entry_of(op)].__name__
        for count, case in enumerate(dice.sample(cases, min(len(cases), 60))):
            if count > 2 and name in served:
                break
            try:
                served |= {name} if operator_agrees(op, *case) else set()
            except Exception as error:  # noqa: BLE001 - all wrong ops are listed at once
                wrong.append(f"{op} with {case[1][0].shape} as {case[2:]}: {error!r:.300}")
                break
    assert not wrong, "\n".join(wrong)
    # A sum over the rows of two operands is left to each shard's own backward, and another dtype needs the memory.
    unserved = {RULES[entry].__name__ for entry in RULES.keys() - layers.ENTRIES} - served
    assert unserved == {"embedding_backward", "reinterpreted"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.virtual] * (case.on == "gpu"))
        for name, case in layers.CASES.items()
        if not any(entry.split(".")[0] in layers.KERNELS for entry in case.entries.split())  # no kernel is at hand
    ],
)
def test_a_layer_of_the_table_gives_the_whole_batchs_results(name):
    case, outcomes = layers.CASES[name], []
    if case.on == "gpu":
        vgpu.enforce("attention")
    devices = lanes(3) if case.on == "gpu" else ["cpu"] * 3
    given = [tensor.to(devices[0]).requires_grad_(tensor.is_floating_point()) for tensor in case.make(6)]
    shards = [shard(own, (3, 2, 1), axis, devices=devices) for own, axis in zip(given, case.axes, strict=False)]
    for arguments in (given, [*shards, *given[len(shards) :]]):
        torch.manual_seed(1)
        results = [result for result in tree_leaves(case.function(*arguments)) if torch.is_tensor(result)]
        losses, leaves = (
            [own.sin().sum() for own in results if own.requires_grad],
            [t for t in given if t.requires_grad],
        )
        grads = torch.autograd.grad(losses, leaves, allow_unused=True) if losses else ()
        outcomes.append(tree_map_only(torch.Tensor, sharded.plain, (results, grads)))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-4)  # of float32 sums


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
    "padded in a circle": lambda x: F.pad(x, (1, 2), mode="circular"),
    "frames that overlap": lambda x: torch.stft(x.flatten(1), 8, 2, window=x.new_ones(8), return_complex=True).abs(),
    "a label's score raised": lambda x: x[:, 0].index_put_((torch.arange(8), x[:, 1].argmax(1)), x[:, 2, 0] * 2, True),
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


@pytest.mark.parametrize("sizes", [(3, 1, 0, 4), (1,) * 8])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: x[1:].transpose(0, 1).reshape(-1, 3).softmax(1),
        lambda x, w: x.view(-1, 3).softmax(1).view(5, 8, 3) + x,
        lambda x, w: (x[1:].view(-1, 3).T * w[0, :, None]).amax(1),
        lambda x, w: F.linear(x, w, w[0]).relu_(),
        lambda x, w: (x[1:].view(-1, 3)[:, 1:].mul_(w[0, 1:]), x.view(-1)[6 * 4 :].exp_(), x)[2],
        lambda x, w: F.cross_entropy(x.view(-1, 3), torch.arange(40, device=HOME) % 3, ignore_index=1),
        lambda x, w: F.multi_head_attention_forward(
            x, x, x, 3, 1, w.repeat(3, 1), None, None, None, False, 0.0, w, None
        )[0],
    ],
)
def test_time_major_rows_stay(fn, sizes):
    assert compare(fn, randn(5, 8, 3), randn(3, 3), dim=1, sizes=sizes) == []


def test_a_reshape_that_mixes_the_rows_joins():
    x = randn(5, 8, 3)
    assert compare(lambda x: x.view(-1, 5).softmax(1), x, dim=1) == [("softmax", x.nbytes)]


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
        lambda x: x @ torch.zeros(4, 5, dtype=x.dtype, device=HOME),
        lambda x: x.norm(dim=(0, 0)),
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


def test_one_hot_refuses_a_label_that_is_no_class():
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        F.one_hot(shard(torch.arange(8), devices=["cpu"] * 4), 7)


@pytest.mark.cuda
def test_an_operand_on_the_wrong_device_is_refused():
    with pytest.raises(RuntimeError, match="same device"):
        shard(randn(8, 3)) + torch.zeros(8, 3)


def test_a_target_that_is_cast_like_an_output_is_cut_like_it():
    out, target = shard(randn(8, 3)), torch.randint(5, (3, 8), device=HOME).T
    cast = target.type_as(out)
    assert (sharded.placement(cast), cast.stride()) == (sharded.placement(out), target.double().stride())
    assert torch.equal(cast, target.double())
