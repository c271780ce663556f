"""Ways to differ from one device that no single op on the rows shows."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from tests.oracle import randn, why_once, wrap
from tests.watch.trials import Box, build, compare, integers, labelled, like_one_device, padded, pairs, rows, table

# Backward


class Weighed(torch.autograd.Function):
    """Applies a function to a weight's gradient."""

    @staticmethod
    def forward(ctx, weight, function):
        ctx.function = function
        ctx.save_for_backward(weight)
        return weight.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.function(grad, *ctx.saved_tensors), None


def zeroed(grad, weight):
    grad = grad.clone()
    grad[weight > 0.2] = 0
    return grad


LINEAR = {
    "mask": lambda grad, weight: grad * (weight < 0.2),
    "assignment": zeroed,
    "masked_fill": lambda grad, weight: grad.masked_fill(weight > 0.2, 0),
    "where": lambda grad, weight: torch.where(weight > 0.2, grad, 0),
    "where not": lambda grad, weight: torch.where(weight > 0.2, 0, grad),
    "leaky": lambda grad, weight: torch.where(weight > 0.2, grad, 0.1 * grad),
    "pieces": lambda grad, weight: torch.cat([grad[:2], 2 * grad[2:]]),
    "an activation's slope": lambda grad, weight: torch.ops.aten.silu_backward(grad, weight),
    "product": lambda grad, weight: grad @ weight.T @ weight,
}
OTHERS = {
    "clamp": lambda grad, weight: grad.clamp(-0.1, 0.1),
    "decay": lambda grad, weight: grad + 0.1 * weight,
    "sign": lambda grad, weight: grad * ((weight > 0) | (grad < 0)),
    "filled": lambda grad, weight: grad.masked_fill(weight > 0.2, 1),
    "where": lambda grad, weight: torch.where(weight > 0.2, grad, weight),
    "its own sign": lambda grad, weight: torch.where(grad > 0, grad, 0.1 * grad),
    "a piece of the weight": lambda grad, weight: torch.cat([grad[:2], weight[2:]]),
    "constant": lambda grad, weight: torch.ones_like(weight),
    "random": lambda grad, weight: grad * random.random(),
}


@pytest.mark.parametrize(("name", "is_linear"), [(name, own is LINEAR) for own in (LINEAR, OTHERS) for name in own])
def test_a_function_on_a_weight_keeps_replicas_if_its_backward_is_linear(name, is_linear):
    function = (LINEAR if is_linear else OTHERS)[name]
    report = compare(lambda: build(lambda net, x: F.linear(x, Weighed.apply(net.lin.weight, function))), rows(8, 3))
    assert bool(report.ran_once) != is_linear
    assert "raises" not in str(report.ran_once)


@like_one_device("every lane would add again")
def test_a_function_that_clips_the_gradient_of_a_loss(net, x):
    return Weighed.apply(net.lin(x).square().mean(), OTHERS["clamp"])


@like_one_device("statistic")
def test_a_function_whose_result_goes_straight_into_another(net, x):
    return F.linear(x, Weighed.apply(Weighed.apply(net.lin.weight, OTHERS["clamp"]), LINEAR["mask"]))


class Twins(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone(), h.clone()

    @staticmethod
    def backward(ctx, first, second):
        return (first + second) / first.norm()


@like_one_device("one of its results is not used")
def test_a_function_with_a_result_that_is_not_used(net, x):
    return Twins.apply(net.lin(x))[0]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.mark_dirty(h)
        return h.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad - grad.mean(0)


@like_one_device("writes to a view")
def test_a_function_that_writes_to_a_view(net, x):
    h = net.lin(x).clone()
    Doubled.apply(h[:, :2])
    return h


@like_one_device(False)
def test_a_view_that_is_written_to_with_gradients_off(net, x):
    h = net.lin(x).clone()
    with torch.no_grad():
        scale = h[:, :1].mul_(2).abs()
    return h * scale


# Counts


@like_one_device("statistic", pairs)
def test_a_relative_error(net, x, y):
    return (net.lin(x)[:, :3] - y).square().sum() / y.square().sum()


@like_one_device("statistic", pairs)
def test_a_count_that_is_smoothed_by_much(net, x, y):
    return (net.lin(x)[:, :3] * (y > 0)).sum() / ((y > 0).sum() + 10)


@like_one_device(False, lambda _: (randn(8, 3), integers(1, 0, 0, 1, 1, 0, 1, 0).double()))
def test_a_mean_under_a_mask_of_floats(net, x, mask):
    return (net.lin(x)[:, 0] * mask).sum() / mask.sum().clamp(min=1)


@pytest.mark.filterwarnings("ignore:size_average")
@like_one_device("statistic", labelled, reduce=torch.sum)
def test_a_sum_by_the_old_option_plus_a_penalty(net, x, labels):
    return F.nll_loss(net.lin(x), labels, size_average=False) + net.lin.weight.norm()


# Sizes and places


@like_one_device(calls=4, args=lambda call: (randn(8, 3), 100 if call < 3 else 5))
def test_a_quotient_of_the_batch_size_that_is_zero_at_first(net, x, group):
    return net.lin(x) * (1 + len(x) // group)


@pytest.mark.filterwarnings("ignore:Using torch.cross")
@like_one_device("depends on the batch size", rows(12, 3))
def test_a_cross_product_with_three_rows_in_a_lane(net, x):
    return torch.cross(net.lin(x)[:, :3], x)


@like_one_device("depends on the batch size")
def test_the_shape_as_a_tensor(net, x):
    return net.lin(x) / torch._shape_as_tensor(x)[0]


@like_one_device(False)
def test_shapes_that_are_broadcast(net, x):
    normal = torch.distributions.MultivariateNormal(net.lin(x)[:, :3], scale_tril=x.exp().diag_embed())
    return normal.log_prob(x), x[:, :1].expand(torch.broadcast_shapes(x.shape, (1, 3)))


@like_one_device("several entries", lambda _: (randn(8, 3), randn(4)))
def test_two_entries_of_a_table_that_is_as_long_as_there_are_lanes(net, x, weights):
    return net.lin(x) * weights[0] + weights[3]


@like_one_device(False, padded)
def test_one_place_in_each_row(net, x, lengths):
    h, numbers = net.lin(x), torch.arange(len(x), device=x.device)
    h[numbers, lengths - 2] = h[:, 0] * 2
    return h[numbers, lengths - 1], h[numbers[:, None], torch.stack([lengths - 2, 0 * lengths], 1)]


@like_one_device("index", padded)
def test_the_rows_numbers_as_places_on_another_axis(net, x, lengths):
    h = net.lin(x).repeat(1, 2, 1)
    return h[:, torch.arange(len(x), device=x.device)]


@like_one_device("index", padded)
def test_the_rows_numbers_as_places_in_a_table(net, x, lengths):
    return net.lin(x)[:, 0, 0] * table(8, 7).to(x)[torch.arange(len(x), device=x.device), lengths]


@like_one_device("squeeze would drop", rows(7, 1, 3), reduce=torch.sum)
def test_a_squeeze_in_a_last_lane_of_one_row(net, x):
    return net.lin(x[..., None, :].expand(-1, 1, 2, -1)).squeeze()[:, 0].square().sum()


@like_one_device(False, rows(7, 3), reduce=torch.sum)
def test_a_squeeze_of_one_number_for_each_row(net, x):
    return (net.lin(x)[:, :1].squeeze() - x[:, 0].squeeze()).square().sum()


@like_one_device(False, rows(7, 1, 3))
def test_a_squeeze_of_another_axis(net, x):
    return net.lin(x).squeeze(1)


def masks(call):
    first, second = (1, 0, 1, 1, 0, 0, 1, 0), (1, 0, 1, 0, 1, 0, 1, 0)
    return randn(8, 3), integers(*first).bool(), integers(*second if call else first).bool()


@like_one_device(args=masks)
def test_two_masks_that_are_equal_at_first(net, x, first, second):
    return net.lin(x)[first] - net.lin(x)[second]


@like_one_device(False, masks)
def test_one_mask_that_is_computed_twice(net, x, mask, other):
    return net.lin(x)[mask * 2 > 0] * x[mask * 2 > 0][:, :1]


@torch.library.custom_op("dpfast_tests::roi_pick", mutates_args=())
def roi_pick(images: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """Like a kernel, it shows no op on its operands."""
    with torch.utils._python_dispatch._disable_current_modes():
        return images[boxes % len(images)]


@like_one_device("roi_pick mixes rows", lambda _: (randn(8, 3), integers(7, 6, 5, 4, 3, 2, 1, 0)))
def test_boxes_that_name_their_image_in_another_librarys_op(net, x, boxes):
    return net.lin(roi_pick(x, boxes))


# State that all threads share


def stacking(net, x):
    net.skips.append(net.lin(x))
    h = net.lin(-x).sin()
    return h * net.skips.pop()


def setting_for_a_while(net, x):
    before, net.config.scale = net.config.scale, 2
    h = net.lin(x) * net.config.scale
    net.config.scale = before
    return h * net.config.scale


def only_reading(net, x):
    return net.lin(x) * net.config.scale * (1 + len(net.skips))


@pytest.mark.parametrize("forward", [stacking, setting_for_a_while, only_reading])
def test_lanes_take_turns_if_forward_changes_shared_state_and_puts_it_back(forward):
    net = build(forward, skips=[], config=Box(scale=3))
    model = wrap(net)
    for _ in range(4):
        torch.testing.assert_close(model(x := randn(8, 3)), net(x))
    assert not why_once(model)
    assert [proof.switches for proof in model._pipeline._proofs._by_kind.values()] == [forward is not only_reading]


@like_one_device("forward-mode AD")
def test_forward_mode(net, x):
    return torch.func.jvp(lambda own: net.lin(own).tanh(), (x,), (torch.ones_like(x),))[1]


@like_one_device("caches parametrizations", setup=lambda net: nn.utils.parametrizations.weight_norm(net.lin))
def test_cached_parametrizations(net, x):
    with parametrize.cached():
        return net.lin(x) * net.lin(-x)


# Outputs

HIDDEN = {
    "generator": (lambda h: (h * n for n in (1, 2)), list),
    "map": (lambda h: map(torch.sin, [h]), list),
    "values": (lambda h: {"a": h}.values(), list),
    "closure": (lambda h: lambda: h, lambda own: own()),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_an_output_that_hides_its_rows(name):
    hide, show = HIDDEN[name]
    net, x = build(lambda net, x: hide(net.lin(x))), randn(8, 3)
    torch.testing.assert_close(show((model := wrap(net))(x)), show(net(x)))
    assert "each lane has its own" in why_once(model)
