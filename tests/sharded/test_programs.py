"""Generated programs of many ops, hooks and streams, on two wrappers' outputs and on plain tensors."""

import collections
import contextlib
import copy
import math
import pickle
import random

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dpfast
from tests.machine import lanes
from tests.oracle import Function

# `a` and `b` are earlier values of one shape, `i` and `j` are axes, and `k` is a small number.
PURE = """
    a + b | a * b | a - P(a) | a / (b.abs() + 1) | a * P(a, a.shape[-1:]) | torch.where(a > 0.01, a, b) | a.tanh()
    a.clamp(-0.3, 0.5) | a.masked_fill(P(a) > 0, 2.0) | torch.lerp(a, b, 0.3) | a.float().double() * 0 + a
    a.sum(i) | a.mean(i, keepdim=True) | a.sum((i, j)) | a.mean() | (a + P(a) / 9).amax(i) | a.logsumexp(i)
    a.softmax(i) | a.cumsum(i) | a.var(i, correction=0) | (a.exp() + 1).norm(dim=i) | a.prod(i) | a.diff(dim=i)
    torch.linalg.vector_norm(a.exp(), k + 1, (i, j)) | a.flip(i) | a.roll(1, i) | a.gather(i, L(a, i).unsqueeze(i))
    a.scatter(i, L(a, i).unsqueeze(i), 3.0) | a.contiguous() | a.clone() | a.repeat_interleave(2, i)
    a[a > 0.01] | a[P(a, a.shape[:1]) > 0] | a[:, [0, -1]] | a[[0, -1]] | a[P(a, a.shape[:1]) > 5]
    a[torch.arange(len(a)), L(a, 1).view(len(a), -1)[:, 0]] | a[:, None] - b[None] | a.mT * a | a[1:] - a[:-1]
    torch.cat([a, b], i) | torch.cat([P(a), a], i) | torch.cat(a.chunk(3, i)[::-1], i) | torch.cat(a.split(1, i), i)
    torch.cat([a, b, a]).sin().split(len(a))[k] | torch.stack([a, b], i) | torch.stack(a.unbind(i), j) | sum(a)
    a @ b.mT | a @ P(a, (a.shape[-1], 2)) | P(a, (2, a.shape[-2])) @ a | F.linear(a, b.flatten(0, -2).mean(0)[None])
    F.conv1d(a, P(a, (2, a.shape[-2], 1))) | F.layer_norm(a + P(a), a.shape[-1:]) | F.pad(a, (1, 1))
    torch.fft.rfft(a, dim=i).real | torch.view_as_real(torch.fft.ifft(a, dim=i)) | torch.complex(a, b).conj().imag * 1
    F.cross_entropy(a, L(a, 1), reduction=reduction) | F.cross_entropy(a, b.softmax(1), reduction=reduction)
    F.mse_loss(a, b, reduction=reduction) | F.kl_div(a.log_softmax(i), b.softmax(i), reduction="batchmean")
    torch.distributions.Normal(a, b.abs() + 1).log_prob(P(a)) | P(a).copy_(a) | P(a).add_(a) | a.new_ones(2)
    a.cpu().to(a.device) | copy.deepcopy(a.detach()) | pickle.loads(pickle.dumps(a.detach())) | (repr(a), a)[1]
    (a.data_ptr(), a)[1] | (a.register_hook(doubled), a)[1] | (a.retain_grad(), a)[1] | a.detach().requires_grad_()
    checkpoint(lambda u, v: (u * v).softmax(-1), a, b, use_reentrant=False) | torch.func.vmap(torch.sin)(a)
    torch.autograd.grad((a * a * b).sum(), a, create_graph=True)[0]
"""
VIEWS = """
    a.transpose(i, j) | a.flatten() | a.reshape(-1, a.shape[-1]) | a.reshape(2, -1) | a.unsqueeze(i) | a.squeeze()
    a.detach() | a[1:] | a[::2] | a[k : k + 3] | a[k] | a[:, k] | a[..., ::2] | a[:0] | a.chunk(2, i)[-1]
    a.diagonal(0, i, j) | a.unflatten(i, (-1, 2)) | a.unfold(i, 2, 2) | a[None].expand(2, *a.shape) * 1
"""
WRITES = """
    a.mul_(P(a)) | a.add_(b.clone()) | a.relu_() | a.copy_(b * 2) | a.masked_fill_(P(a) > 0, 1.0)
    a.__setitem__(0, 1.5) | a.__setitem__(a > 0.01, 0.0) | a.__setitem__((..., 0), b[..., 0].clone())
    a.unsqueeze_(i) | a.transpose_(i, j) | a.squeeze_() | torch._foreach_add_([a], 1) | a.cumsum_(i)
    (a.data.mul_(1), a)[1]
"""
PURE, VIEWS, WRITES = (
    [op.strip() for op in text.strip().replace("\n", "|").split("|")] for text in (PURE, VIEWS, WRITES)
)
RESHAPES = ["a.unsqueeze_(i)", "a.transpose_(i, j)", "a.squeeze_()"]


def P(like, shape=None):
    """A plain operand."""
    shape = like.shape if shape is None else shape
    return torch.linspace(-1, 2, math.prod(shape), dtype=like.dtype).sin().view(shape).to(like.device)


def L(like, axis):
    """Labels for an axis."""
    shape = like.shape[:axis] + like.shape[axis + 1 :]
    return (torch.arange(math.prod(shape)) * 7 % max(like.shape[axis], 1)).view(shape).to(like.device)


NAMES = {"torch": torch, "F": F, "P": P, "L": L, "copy": copy, "pickle": pickle, "checkpoint": checkpoint}
NAMES["doubled"] = lambda grad: None if grad is None else grad * 2


@contextlib.contextmanager
def side_stream(device):
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)
    torch.cuda.synchronize(device)


def outputs(rng, inputs, dim, device):
    """Two sharded outputs, which mostly have the same cuts."""
    ids = [lanes(4)[i] for i in rng.choice([[0, 1, 2, 3], [2, 0, 1], [0, 0, 1]])]
    cuts = [{"device_ids": ids, "balance": [rng.randint(1, 3) for _ in ids]}]
    cuts.append(cuts[0] if rng.random() < 0.7 else {"device_ids": lanes(3)[1:]})
    options = {"output_device": device, "dim": dim, "outputs": "sharded"}
    models = [dpfast.FastDataParallel(Function(lambda _, x: x * 1), **cut, **options) for cut in cuts]
    return [model(x) for model, x in zip(models, inputs, strict=True)]


def grow(rng, actual, expected, log):
    """Add some steps' values to both lists. Returns False if torch refused a write, which may have been half done."""
    ops = rng.choice([PURE + VIEWS + WRITES, PURE + 4 * VIEWS + 5 * WRITES])
    for _ in range(rng.randint(3, 10)):
        op, first = rng.choice(ops), rng.choice([-1, -1, rng.randrange(len(expected))])
        like = expected[first]
        second = rng.choice([n for n, other in enumerate(expected) if other.shape == like.shape])
        numbers = {"i": rng.randrange(like.ndim or 1), "j": rng.randrange(like.ndim or 1), "k": rng.randrange(3)}
        numbers["reduction"] = rng.choice(["none", "mean", "sum"])
        try:
            _ = like.grad_fn  # torch crashes on a hook for a view that a write has made invalid
            wanted = eval(op, NAMES | numbers | {"a": like, "b": expected[second]})
        except (RuntimeError, IndexError, ValueError, TypeError):
            if op in WRITES:
                return False
            continue
        aside = like.is_cuda and rng.random() < 0.1
        log.append((op, first, second, numbers, aside))
        try:
            with side_stream(like.device) if aside else contextlib.nullcontext():
                got = eval(op, NAMES | numbers | {"a": actual[first], "b": actual[second]})
        except RuntimeError as error:
            watched = any("retain_grad" in step[0] for step in log[1:])
            if watched and op in RESHAPES and "Call retain_grad() afterwards" in str(error):  # a documented limit
                return False
            raise
        if isinstance(wanted, torch.Tensor) and wanted.numel() < 3000:
            actual.append(got)
            expected.append(wanted)
    return True


def backward(values, chosen):
    sum((values[n] * P(values[n])).sum() if n % 2 else values[n].sum() for n in chosen).backward()


def backward_runs(expected, chosen):
    try:
        backward(expected, chosen)
    except RuntimeError:  # a write has spoilt what was saved
        return False
    return True


def keeps_gradient(expected):
    try:
        return expected.is_leaf or expected.retains_grad
    except RuntimeError:  # torch refuses to look at some views after a write
        return False


def same(actual, expected):
    assert (actual is None) == (expected is None)
    if expected is not None:
        assert (actual.device, actual.requires_grad) == (expected.device, expected.requires_grad)
        torch.testing.assert_close(actual.detach().cpu(), expected.detach().cpu(), equal_nan=True)


def compare_program(rng, log):
    """Returns how far torch let the comparison get."""
    shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
    dim = rng.choice([0, 0, 0, min(1, len(shape) - 1)])
    shape[dim] = rng.randint(1, 9)
    device, tracked = rng.choice([*lanes(4)[::3], lanes(1)[0], torch.device("cpu")]), rng.random() < 0.8
    torch.manual_seed(0)
    values = torch.randn(2, *shape, dtype=torch.float64).to(device)
    ours, theirs = ([x.clone().requires_grad_(tracked) for x in values] for _ in range(2))
    log.append((shape, dim, device))
    actual, expected = outputs(rng, ours, dim, device), [x * 1 for x in theirs]
    if not grow(rng, actual, expected, log):
        return "refused"
    chosen = [n for n, value in enumerate(expected) if value.requires_grad and rng.random() < 0.6]
    log.append(chosen)
    differentiated = bool(chosen) and backward_runs(expected, chosen)
    if differentiated:
        backward(actual, chosen)
        for got, wanted in zip(ours + actual, theirs + expected, strict=True):
            if keeps_gradient(wanted):
                same(got.grad, wanted.grad)
    for got, wanted in zip(actual, expected, strict=True):
        same(got, wanted)
    return "gradients" if differentiated else "values"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.without_rules("asserts")  # torch refuses some indices
@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 1000), marks=pytest.mark.long)], ids=str)
def test_programs_equal_those_on_plain_tensors(seeds):
    outcomes = collections.Counter()
    for seed in seeds:
        log = []
        try:
            outcomes[compare_program(random.Random(seed), log)] += 1
        except Exception:
            print(f"seed {seed}", *log, sep="\n")
            raise
    assert outcomes["gradients"] > len(seeds) / 3
    assert outcomes["refused"] < len(seeds) / 4
