"""torch's op samples on spread tensors, forward and backward, in place too."""

import itertools

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dpfast.links import Route
from dpfast.once.engine import Engine
from dpfast.once.losses import Losses, Scalings
from dpfast.once.spread import Lanes, Wrap, is_spread
from dpfast.rules import Cut
from tests.rules.test_samples import op_infos

CPU = torch.device("cpu")
# Each lane has its own random numbers and its own BatchNorm, and new memory has any values.
BY_LANE = "empty resize rand normal dropout bernoulli multinomial uniform cauchy exponential geometric rrelu fractional"
BY_LANE += " attention batch_norm"


def spread(engine, tensor, cut):
    return Wrap.apply(engine, cut, *(part.clone() for part in engine.parts(tensor, cut, "")))


def results(function, sample, axis=None):
    """The outputs and the gradients, with the first operand cut on this axis."""
    given = sample.input, sample.args, sample.kwargs
    x, args, kwargs = tree_map_only(Tensor, lambda own: own.detach().clone().requires_grad_(own.requires_grad), given)
    if axis is not None:
        lanes = Lanes((CPU, CPU), (x.shape[axis] - 1 if x.shape[axis] % 2 else 1, 1), CPU)
        engine = Engine(lanes, Route(), {}, {}, Losses(Scalings()))
    torch.manual_seed(0)
    output = function(x.clone() if axis is None else spread(engine, x, Cut(axis)), *args, **kwargs)
    outputs = [own for own in tree_leaves(output) if isinstance(own, Tensor)]
    values = [(own.full() if is_spread(own) else own).detach() for own in outputs]
    if axis is not None:
        engine.losses = None  # forward has ended
    ends, grads = [own for own in outputs if own.requires_grad and own.layout == torch.strided], []
    for own in ends:
        grad = torch.arange(own.numel()).cos().view(own.shape).to(own.dtype)
        grads.append(spread(engine, grad, own.cut) if is_spread(own) and own.cut else grad)
    torch.autograd.backward(ends, grads)
    return values, [own.grad for own in tree_leaves((x, args, kwargs)) if isinstance(own, Tensor)]


def trials(info):
    """A few samples that run as they are, each with the function to call and its results."""
    dtypes = [own for own in (torch.float64, torch.float32, torch.int64) if own in info.supported_dtypes("cpu")]
    if not dtypes or any(word in info.name for word in BY_LANE.split()):
        return
    needs_grad = info.supports_autograd and dtypes[0].is_floating_point
    samples = itertools.islice(info.sample_inputs("cpu", dtypes[0], requires_grad=needs_grad, set_seed=False), 30)
    samples = [own for own in samples if type(own.input) is Tensor and own.input.layout == torch.strided]
    samples = [own for own in samples if 1 < own.input.numel() < 5000]
    functions = itertools.cycle([info.op, info.inplace_variant or info.op])
    for sample, function in zip(samples[:: len(samples) // 3 or 1], functions, strict=False):
        try:
            yield function, sample, results(function, sample)
        except (RuntimeError, AssertionError):  # such as a kernel for GPUs only, or a write that would broadcast
            continue


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_each_op_gives_the_plain_ops_results():
    wrong, count = [], 0
    for info in op_infos():
        for function, sample, wanted in trials(info):
            for axis in (axis for axis, length in enumerate(sample.input.shape[:3]) if length > 1):
                count += 1
                try:  # float32 sums are taken in another order
                    torch.testing.assert_close(
                        results(function, sample, axis), wanted, rtol=1e-5, atol=1e-6, equal_nan=True
                    )
                except Exception as error:  # noqa: BLE001 - all wrong ops are listed at once
                    wrong.append(f"{info.name} of {list(sample.input.shape)}, cut on axis {axis}: {error!r:.200}")
    assert wrong == []
    assert count > 2000
