"""To ordinary code, a sharded tensor is a tensor on the output device."""

import concurrent.futures
import copy
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import distributions

from dpfast import _torch, sharded
from dpfast.links import Route
from dpfast.sharded import ShardedTensor, placement
from tests.machine import lanes
from tests.sharded.making import HOME, compare, randn, shard


def test_metadata_needs_no_join():
    x, joins = randn(8, 3, 2), []
    out = shard(x, joins=joins)
    for read in (len, torch.numel, torch.is_tensor, torch.is_floating_point, lambda t: t.type()):
        assert read(out) == read(x)
    for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "layout", "nbytes", "is_sparse"):
        assert getattr(out, name) == getattr(x, name)
    assert (out.stride(), out.is_contiguous(), {out: 1}[out]) == (x.stride(), True, 1)
    assert out.to(HOME) is out.double() is out.contiguous() is out
    assert placement(out) == (0, (3, 1, 4), tuple(lanes(4)[i] for i in (0, 1, 3)))
    assert placement(x) is None
    assert joins == []


def test_it_has_the_layout_that_gathering_would_give():
    x = randn(8, 3, 2, 2)
    assert shard(x.contiguous(memory_format=torch.channels_last)).sin().stride() == (12, 1, 6, 3)
    assert compare(lambda out: out.view(8, -1) * 2 if placement(out) else out.flatten(1) * 2, x.transpose(2, 3)) == []


def test_a_join_happens_once_and_frees_the_shards():
    shards, joins = [randn(2, 3, device=device, grad=False) for device in lanes(3)], []
    expected = torch.cat([piece.cpu() for piece in shards])
    out = sharded.wrap(shards, 0, HOME, Route(), lambda *event: joins.append(event))
    view, refs = out.t(), [weakref.ref(piece.untyped_storage()) for piece in shards]
    del shards
    for _ in range(2):
        torch.testing.assert_close((view @ out).cpu(), expected.t() @ expected)
    assert joins == [("matmul", 6 * 3 * 8)]
    assert [ref() for ref in refs] == [None] * 3
    assert placement(out) is placement(view) is None


def test_reading_a_corner_leaves_the_rest_in_place():
    x, joins = randn(8, 100), []
    out = shard(x, joins=joins)
    assert out[4, 2].item() == x[4, 2].item()
    assert out[0, :3].tolist() == x[0, :3].tolist()
    assert f"{out[7, 1]:.3f}" == f"{x[7, 1]:.3f}"
    assert [nbytes for _, nbytes in joins] == [8, 24, 8]
    assert placement(out) is not None
    out.zero_()
    assert out[4, 2].item() == 0  # not the copy made before


def test_reading_every_row_costs_little_more_than_a_join():
    x, joins = randn(8, 5), []
    assert [row.tolist() for row in shard(x, joins=joins)] == x.tolist()
    assert sum(nbytes for _, nbytes in joins) <= 1.5 * x.nbytes


READS = {
    "repr": lambda x: repr(x.detach()),
    "str": lambda x: f"{x.detach()}",
    "numpy": lambda x: x.detach().cpu().numpy().tolist(),
    "forced numpy": lambda x: x.numpy(force=True).tolist(),
    "np.array": lambda x: np.asarray(x.detach().cpu()).tolist(),
    "unbound tolist": torch.Tensor.tolist,
    "scalars": lambda x: (float(x.detach()[5, 1]), int(x.argmax()), bool(x[0, 0] > 0), [1, 2, 3][x.argmax(1)[0]]),
    "contains": lambda x: x[6, 2].item() in x,
    "reversed": lambda x: reversed(x).tolist(),
    "torch.tensor": lambda x: torch.tensor([x.detach()[0, 0], x.detach()[7, 2]]).tolist(),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float16).tolist(),
    "dlpack": lambda x: torch.from_dlpack(x.detach()).tolist(),
    "storage": lambda x: (x.untyped_storage().nbytes(), x[1].data_ptr() - x.data_ptr()),
    "as an index": lambda x: torch.arange(3, device=x.device)[x.argmax(1)].tolist(),
    "fancy index": lambda x: x[torch.arange(8), x.argmin(1)].tolist(),
    "into a buffer": lambda x: torch.zeros(9, 3, device=x.device)[1:].copy_(x).tolist(),
    "as out": lambda x: torch.neg(x.detach(), out=x.detach().clone()).tolist(),
    "bits": lambda x: x.detach().view(torch.int64).tolist(),
    "sparse": lambda x: x.detach().cpu().to_sparse().values().tolist(),
    "equal": lambda x: (torch.equal(x, x.flip(1)), torch.allclose(x, x + 1e-12)),
    "unique": lambda x: [part.tolist() for part in x.argmax(1).unique(return_counts=True)],
    "resized": lambda x: x.detach().clone().resize_(2, 2).t_().tolist(),
}


@pytest.mark.parametrize("device", [HOME, "cpu"], ids=["home", "cpu"])
@pytest.mark.parametrize("name", READS)
def test_reads(name, device):
    x = randn(8, 3, device=device)
    assert READS[name](shard(x)) == READS[name](x.clone())


def test_torchs_own_direct_reads_join():
    cuts = shard(torch.tensor([1, 3, 4, 7]), (3, 1))
    assert [len(part) for part in torch.arange(9).tensor_split(cuts)] == [1, 2, 1, 3, 2]


def test_numpy_shares_memory_and_refuses_gradients():
    out = shard(randn(8, 3, device="cpu"))
    with pytest.raises(RuntimeError, match="requires grad"):
        out.numpy()
    out.detach().numpy()[0] = 7
    assert out[0].tolist() == [7] * 3


def test_assigning_data():
    x = randn(8, 3, grad=False)
    out = shard(x)
    row = out[1]
    out.data = shard(x[:4].float() * 2, (1, 3))
    assert out.tolist() == out.detach().tolist() == (x[:4].float() * 2).tolist()
    assert row.tolist() == x[1].tolist()


def test_canary_watch_data_assignment():
    x, other = randn(8, 3, grad=False), randn(2)
    other.data = (out := shard(x))[2:].T
    out.mul_(2)
    assert type(other) is torch.Tensor
    assert torch.equal(other, 2 * x[2:].T)


@pytest.mark.parametrize("grad", [False, True])
def test_it_is_saved_and_copied_as_a_plain_tensor(grad):
    x, file = randn(8, 3, grad=grad), io.BytesIO()
    torch.save({"out": shard(x)}, file)
    assert b"dpfast" not in file.getvalue()
    file.seek(0)
    leaf = shard(x).detach().requires_grad_(grad)
    leaf.note = "kept"
    copies = [torch.load(file)["out"], pickle.loads(pickle.dumps(leaf)), copy.deepcopy(leaf), copy.copy(leaf)]
    for result in copies:
        assert (type(result), result.requires_grad, result.device) == (torch.Tensor, grad, HOME)
        assert torch.equal(result, x)
    assert copies[1].note == copies[2].note == "kept"
    copies[2].detach().zero_()
    assert torch.equal(leaf, x)


def test_deepcopy_of_a_non_leaf_is_refused_as_by_torch():
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(shard(randn(8, 3)))


def test_inference_mode_on_either_side():
    x = randn(8, 3)

    def read_under_inference(out):
        with torch.inference_mode():
            assert torch.equal(out[:, :2].reshape(-1).cumsum(0), x[:, :2].reshape(-1).cumsum(0))
            out.T @ out
        return out.sin() @ out.T

    compare(read_under_inference, x)
    with torch.inference_mode():
        out = shard(x)
    assert out.is_inference()
    assert out[1:].is_inference()
    torch.testing.assert_close(out[1:].softmax(1) @ out.T, x[1:].softmax(1) @ x.T)
    with pytest.raises(RuntimeError, match="nference"):
        out.add_(1)


@pytest.mark.parametrize(
    "log_prob",
    [
        lambda x, y: distributions.Categorical(logits=x).log_prob(y),
        lambda x, y: distributions.Categorical(logits=x).entropy(),
        lambda x, y: distributions.Normal(x[:, 0], x[:, 1].exp()).log_prob(y),
        lambda x, y: distributions.Bernoulli(logits=x[:, 0]).log_prob((y > 0).double()),
        lambda x, y: distributions.kl_divergence(distributions.Normal(x, 2.0), distributions.Normal(0.0, x.exp())),
    ],
)
def test_distributions_stay_on_the_shards(log_prob):
    assert compare(log_prob, randn(8, 3), torch.randint(3, (8,), device=HOME)) == []


def test_accelerates_conversions():
    pytest.importorskip("accelerate")
    from accelerate.utils import convert_to_fp32, send_to_device
    from transformers.trainer_pt_utils import nested_concat, nested_detach, nested_numpify

    x = randn(8, 3, dtype=torch.bfloat16)
    out = convert_to_fp32(send_to_device({"logits": shard(x)}, HOME))["logits"]
    assert (out.dtype, placement(out).sizes) == (torch.float32, (3, 1, 4))
    predictions = nested_concat(nested_detach(out), nested_detach(out[:, :2]))
    assert nested_numpify(predictions)[:, :2].tolist() == x[:, :2].repeat(2, 1).tolist()


class Tagged(torch.Tensor):
    pass


def test_beside_another_subclass():
    x, y = randn(8, 3), randn(8, 3)
    for result in (
        shard(x) + y.as_subclass(Tagged),
        y.as_subclass(Tagged) + shard(x),
        shard(x).as_subclass(Tagged) + y,
    ):
        assert type(result) is Tagged
        assert torch.equal(result, x + y)


def test_under_a_dispatch_mode():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        compare(lambda x: x.sin()[1:] @ x.T, randn(8, 3))
    assert counter.get_total_flops() == 2 * 3 * (2 * 7 * 3 * 8)


def test_threads_share_one_join():
    x, joins = randn(8, 3, grad=False), []
    for _ in range(10):
        out = shard(x, joins=joins)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda i, out=out: (out * 1 if i % 2 else out.roll(8, 0)).cpu(), range(8)))
        torch.testing.assert_close(results, [x.cpu()] * 8)
    assert joins == [("roll", x.nbytes)] * 10


@pytest.mark.parametrize(("shape", "sizes"), [((0, 3), (0, 0)), ((8, 0), (3, 5))])
def test_no_elements(shape, sizes):
    compare(lambda x: x[:, :2].sin().sum(0) + x.sum(), randn(*shape), sizes=sizes)


def test_shards_of_different_dtypes_are_promoted():
    out = sharded.wrap([torch.ones(1, dtype=torch.int32), torch.full((2,), 0.5)], -1, torch.device("cpu"), Route())
    assert (out.dtype, out.tolist()) == (torch.float32, [1, 0.5, 0.5])


def test_canary_above_autograd():
    seen, weight = [], torch.ones(3, 3, requires_grad=True)

    def handler(op, args, kwargs, is_step):
        seen.append((op, is_step, args[1].dtype, args[1].grad_fn is not None))
        return op(sharded.plain(args[0]), args[1]) * 2 if op is torch.ops.aten.mm.default else op(*args, **kwargs)

    out = shard(torch.ones(8, 3, dtype=torch.bfloat16), devices=["cpu"] * 4)
    with _torch.no_subclass_function(), torch.autocast("cpu"):
        result = _torch.AboveAutograd(handler).call(torch.nn.functional.linear, (out, weight), {})
    result.sum().backward()
    assert seen == [(torch.ops.aten.mm.default, True, torch.bfloat16, True)]
    assert weight.grad.tolist() == [[16] * 3] * 3


def test_canary_subclassing():
    assert _torch.subclassing.fault is None
    hollow = _torch.hollow(ShardedTensor, (2,), (1,), 0, torch.float32, torch.device("cpu"), 8)
    with _torch.no_subclass_function(), _torch.no_dispatch():
        with pytest.raises(RuntimeError) as caught:
            hollow.sum()
        assert _torch.is_refusal(caught.value)
        _torch.fill(hollow, torch.ones(2).untyped_storage())
        assert hollow.sum() == 2
    base = torch.zeros(2, 3)
    view, other = base[0], base.T
    _torch.exchange(base, other)
    assert (base.shape, _torch.is_view(base), view._base is other) == ((3, 2), True, True)
    assert (_torch.dispatches_to_python(hollow), _torch.dispatches_to_python(base)) == (True, False)
    assert _torch.is_composite(torch.ops.aten.linear.default)
