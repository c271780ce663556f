"""One model for each of the watch's stops. Each asserts its reason, so that no other stop can stand in for it.

The other files of this folder assert the reasons of the few that are not here.
"""

import builtins
import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dpfast import watch
from tests.machine import lanes
from tests.oracle import HOME, linear, randn, wrap
from tests.watch.trials import Box, build, compare, integers, labelled, like_one_device, padded, pairs, rows, table

# Ops


@like_one_device("flip mixes rows at test_stops.py:")
def test_an_op_that_mixes_rows(net, x):
    return net.lin(x).flip(0)


@like_one_device("asks whether a weight is a leaf")
def test_a_branch_on_whether_a_weight_is_a_leaf(net, x):
    return net.lin(x) * (2 if net.lin.weight.is_leaf else 3)


@like_one_device("sub meets the rows with a statistic")
def test_rows_that_meet_a_statistic(net, x):
    return net.lin(x) - net.lin(x).mean(0)


@like_one_device("exp computes with a statistic")
def test_a_function_of_a_statistic(net, x):
    return net.lin(x).mean().exp()


@like_one_device("a statistic of the batch is read on the host")
def test_a_statistic_read_on_the_host(net, x):
    return net.lin(x) * x.mean().item()


@like_one_device("a row's value is read on the host", rows(4, 3))
def test_a_rows_value_read_on_the_host(net, x):
    first = x[:, 0]
    try:
        return net.lin(x) * first.item()
    except RuntimeError:
        return net.lin(x)


@like_one_device("mul meets rows with other rows", lambda _: (randn(8, 3), integers(1, 0, 1, 0, 0, 1, 0, 1).bool()))
def test_rows_that_meet_other_rows(net, x, mask):
    return net.lin(x)[mask] * net.lin(x)[~mask]


@like_one_device("mm meets rows with other rows", pairs)
def test_rows_that_meet_rows_on_another_axis(net, a, b):
    return net.lin(a) @ net.lin(b).T


@like_one_device("mul meets rows with their numbers")
def test_rows_that_meet_their_numbers(net, x):
    return net.lin(x) * torch.arange(len(x), device=x.device)[:, None]


@like_one_device("t meets rows with their numbers")
def test_a_table_of_places_that_is_turned(net, x):
    return net.lin(x), (x > -9).nonzero().t()[0]


@like_one_device("mul meets rows with a table at", offsets=table(8, 5))
def test_rows_that_meet_a_table(net, x):
    return net.lin(x) * net.offsets[: 8 if "[8, 3]" in repr(x.shape) else 2]


@like_one_device("as many entries as there are lanes", lambda _: (randn(8, 4, 3), randn(4, 1)))
def test_a_table_with_an_entry_for_each_lane(net, x, scale):
    return net.lin(x * scale)


@like_one_device("view mixes rows", rows(4, 3))
def test_a_view_of_one_row_inside_torch(net, x):
    return torch.ops.aten.view.default(net.lin(x).t().contiguous(), [-1, 2])


@like_one_device("BatchNorm mixes rows", rows(6, 8, 3), gru=nn.GRU(3, 5), norm=nn.BatchNorm1d(5))
def test_batchnorm_on_rows_that_the_user_has_not_cut(net, x):
    return net.norm(net.gru(x)[0].flatten(0, 1))


@like_one_device("pad_packed_sequence has no total_length", padded, gru=nn.GRU(3, 5))
def test_a_tensor_that_differs_and_is_used(net, x, lengths):
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(net.gru(packed)[0], batch_first=True)[0].mean(1)


@like_one_device("pad_packed_sequence has no total_length", padded, gru=nn.GRU(3, 5))
def test_the_size_of_a_tensor_that_differs(net, x, lengths):
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return net.lin(x) / pad_packed_sequence(net.gru(packed)[0], batch_first=True)[0].size(1)


@torch.library.custom_op("dpfast_tests::column_sums", mutates_args=())
def column_sums(x: torch.Tensor) -> torch.Tensor:
    with torch.utils._python_dispatch._disable_current_modes():  # as unseen as a kernel
        return x.sum(0)


@like_one_device("column_sums is an op of another library")
def test_another_librarys_op_whose_result_has_no_rows(net, x):
    return net.lin(x + column_sums(x))


# Sizes


@like_one_device("view mixes rows")
def test_a_view_that_regroups_rows(net, x):
    return net.lin(x).view(2, -1).softmax(1).view(-1, 5)


@like_one_device("einsum mixes rows", rows(4, 3))
def test_an_einsum_of_single_rows(net, x):
    return torch.einsum("ic,jc->ij", net.lin(x), net.lin(x)).sum(1)


AS_LONG_AS_A_SHARD = {
    "gather": lambda net, x: x.gather(1, integers(0, 0)[:, None]),
    "scatter": lambda net, x: x.scatter(1, integers(0, 0)[:, None], 7.0),
    "scatter_add_": lambda net, x: x.new_zeros(2, 3).scatter_add_(1, integers(0, 0)[:, None], x),
    "as_strided": lambda net, x: x.as_strided((2, 2), (3, 1)),
    "vsplit": lambda net, x: x.vsplit([2])[0],
    "unsafe_split": lambda net, x: x.unsafe_split(2)[0],
    "solve_ex": lambda net, x: torch.linalg.solve_ex(x[:, :2].exp().diag_embed(), x.new_ones(2, 2))[0],
    "solve": lambda net, x: torch.linalg.solve(x[:, :2].exp().diag_embed(), x.new_ones(2, 2)),
}


@pytest.mark.parametrize("forward", AS_LONG_AS_A_SHARD.values(), ids=AS_LONG_AS_A_SHARD)
def test_a_fixed_size_that_is_a_shards_by_chance(forward):
    like_one_device("a fixed number of rows is taken")(forward)()


@like_one_device("a fixed number of rows is taken")
def test_a_slice_that_covers_a_shard(net, x):
    return net.lin(x)[:2]


@like_one_device("div takes the batch size as a value")
def test_the_batch_size_as_an_operand(net, x):
    return net.lin(x).div(len(x))


@like_one_device("Python computes with the batch size")
def test_the_batch_size_as_a_plain_number(net, x):
    return net.lin(x) * sum(range(x.size(0)))


@like_one_device("Python computes with the batch size")
def test_the_batch_size_in_arithmetic_that_gives_no_number(net, x):
    return net.lin(x) * ("a" * x.size(0)).count("a")


@like_one_device("Python computes with the batch size")
def test_the_batch_size_from_the_built_in_len(net, x):
    return net.lin(x) / builtins.len(x)


@like_one_device("a branch depends on the batch size")
def test_a_branch_on_the_batch_size(net, x):
    return net.lin(x) * (2 if len(x) > 4 else 1)


@like_one_device("compares the sizes of two batches", lambda _: (randn(8, 3), integers(1, 1, 1, 0, 0, 1, 0, 1).bool()))
def test_a_comparison_of_two_batches_sizes(net, x, mask):
    return net.lin(x) * (2 if len(x[mask]) == len(x) else 1)


# Calls of torch's


@like_one_device("tolist takes rows to the host")
def test_rows_taken_to_the_host(net, x):
    return net.lin(x) * max(x[:, 0].tolist())


@like_one_device("forward puts a hook on a tensor")
def test_a_hook_on_a_tensor(net, x):
    h = net.lin(x)
    h.register_hook(lambda grad: grad / grad.norm())
    return h.tanh()


@like_one_device("forward starts a backward pass")
def test_a_backward_pass_in_forward(net, x):
    net.lin(x).square().mean().backward()
    return net.lin(x)


@like_one_device("forward reads a gradient", before=lambda net, _: net.lin.bias.sum().backward())
def test_a_read_of_a_gradient(net, x):
    return net.lin(x) * (1 if net.lin.bias.grad is None else 2)


@like_one_device("forward differentiates a mean")
def test_the_gradient_of_a_mean(net, x):
    h = net.lin(x)
    return h + torch.autograd.grad(h.sin().mean(), h, create_graph=True)[0]


@like_one_device("gru takes the axis that was cut for time", rows(8, 6, 3), options={"in_dims": 0}, gru=nn.GRU(3, 5))
def test_a_recurrent_layer_that_is_cut_along_time(net, x):
    return net.gru(x)[0]


@like_one_device("puts new memory under a tensor", kept=table(8, 5))
def test_rows_put_under_a_buffer(net, x):
    old, net.kept.data = net.kept.data, net.lin(x).detach()
    return net.lin(x), old


@like_one_device("puts other rows under a tensor")
def test_rows_put_under_a_new_tensor(net, x):
    scale = torch.ones(1).to(x)
    scale.data = x.abs()
    return net.lin(x / scale.amax())


# Branches and random numbers


@like_one_device("a branch or a random draw depends on the batch")
def test_one_line_that_asks_any_and_all(net, x):
    signs = (x[:, 0] > 1).any(), (x[:, 0] > -1).all()
    return net.lin(x) * sum(map(bool, signs))


@like_one_device("a branch inside a checkpoint", lambda _: (randn(8, 3), integers(1, 0, 0, 0, 0, 0, 0, 0).bool()))
def test_a_branch_inside_a_checkpoint(net, x, mask):
    return checkpoint(lambda h: h.sin() if mask.any() else h.cos(), net.lin(x), use_reentrant=False)


@like_one_device("one random draw serves", setup=lambda net: setattr(net, "dice", torch.Generator().manual_seed(3)))
def test_a_draw_from_a_generator_of_its_own(net, x):
    return net.lin(x) * torch.rand(5, generator=net.dice).to(x)


@like_one_device("the lanes would each repeat")
def test_draws_by_row_from_a_generator_of_its_own(net, x):
    return net.lin(x + torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(3)))


@like_one_device("forward seeds a generator")
def test_a_forward_that_seeds(net, x):
    torch.manual_seed(3)
    return net.lin(x)


@pytest.mark.cuda
def test_a_forward_that_starts_to_seed_with_no_new_torch_call():
    def forward(net, x, call):
        for generator in torch.cuda.default_generators if call > 2 else ():
            generator.manual_seed(3)
        return F.dropout(net.lin(x))

    model = wrap(build(forward))
    masks = [model(torch.ones(8, 3).to(HOME, torch.float64), call).eq(0).view(4, -1) for call in (1, 2, 3)]
    assert len(masks[-1].unique(dim=0)) > 1
    assert list(model.report().ran_once) == ["forward seeds a generator"]


def with_a_table(call):
    """It has as many entries as there are lanes."""
    return *rows(8, 3)(call), table(4, 5).to(HOME, torch.float64)


@like_one_device("reads the size of a table", args=with_a_table)
def test_the_size_of_a_table_with_an_entry_for_each_lane(net, x, entries):
    return net.lin(x) * entries.shape[0]


@like_one_device("loops over a table", args=with_a_table)
def test_a_loop_over_a_table_with_an_entry_for_each_lane(net, x, entries):
    return net.lin(x) + sum(entries.unbind())


def test_a_wrapper_inside_the_module_that_asks_for_the_whole_batch():
    def make(inside=lambda norm: norm):
        return build(lambda net, x: net.norm(net.lin(x)), norm=inside(nn.BatchNorm1d(5).to(HOME, torch.float64)))

    model, x = wrap(make(lambda norm: wrap(norm, whole_batch=True))), randn(8, 3)
    assert_close(model(x), make()(x))
    assert "has whole_batch" in str(model.report().ran_once)


@like_one_device("draws random numbers on the host")
def test_a_draw_from_pythons_generator(net, x):
    return net.lin(x) * random.random()


@pytest.mark.cuda
def test_a_draw_on_gpus_of_different_kinds(monkeypatch):
    real = torch.cuda.get_device_properties

    def properties(device):
        known = real(device)
        members = {name: getattr(known, name) for name in dir(known) if not name.startswith("_")}
        return Box(**members | {"multi_processor_count": 10 + (device == lanes(2)[1])})

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    make = functools.partial(build, lambda net, x: net.lin(x) * torch.rand_like(net.lin.bias))
    assert "GPUs of different kinds" in str(compare(make, rows(8, 3)).ran_once)


def scripted(source):
    return torch.jit.CompilationUnit(source).function


@like_one_device(
    "compiled code reads a statistic",
    setup=lambda net: setattr(net, "step", scripted("def function(x):\n  return x * 2 if (x > 2).any() else x\n")),
)
def test_a_branch_in_torchscript(net, x):
    return net.lin(net.step(x))


@pytest.mark.long
@like_one_device("compiled code has a branch")
def test_a_branch_beside_compiled_code(net, x):
    h = torch.compile(torch.sin, backend="eager")(net.lin(x))
    return h * 2 if (x > 2).any() else h


# State


@like_one_device("forward writes to an argument")
def test_a_write_to_an_argument(net, x):
    return net.lin(x.mul_(2))


@like_one_device("writes what it has computed from the rows to its state", code=table(5))
def test_a_write_of_rows_to_a_buffer(net, x):
    net.code.lerp_(net.lin(x).detach().mean(0), 0.5)
    return net.lin(x)


def with_a_clock_in_a_closure(net):
    clock = torch.zeros((), dtype=torch.float64)
    net.tick = lambda: clock.add_(1).clone()


@like_one_device("writes to a tensor that all lanes would share", setup=with_a_clock_in_a_closure)
def test_a_write_to_a_shared_tensor(net, x):
    return net.lin(x) * net.tick()


@like_one_device("leaves the batch size in self.batch_size", batch_size=8)
def test_the_batch_size_left_on_the_module(net, x):
    net.batch_size = x.size(0)
    return net.lin(x).view(net.batch_size, 5)


@like_one_device("leaves what it has computed from the rows in self.kept", kept={})
def test_rows_left_in_a_container(net, x):
    net.kept["features"] = net.lin(x).detach()
    return net.lin(x)


@like_one_device("leaves a new parameter", gain=None)
def test_a_new_parameter(net, x):
    if net.gain is None:
        net.gain = nn.Parameter(x.new_ones(5))
    return net.lin(x) * net.gain


@like_one_device("leaves a new layer", head=None)
def test_a_new_layer(net, x):
    if net.head is None:
        net.head = nn.PReLU().to(x)
    return net.head(net.lin(x))


@like_one_device("leaves a submodule", helper=Box())
def test_a_submodule_left_on_a_helper(net, x):
    net.helper.last = net.lin
    return net.lin(x), net.helper.last is net.lin


@like_one_device("forward changes the dict that it is given", lambda _: ({"x": randn(8, 3)},))
def test_a_change_to_a_container_among_the_arguments(net, batch):
    batch["seen"] = True
    return net.lin(batch["x"])


def with_a_list_of_layers(net):
    net.order = [net.lin, net.other]


@like_one_device("changes a container that holds weights", setup=with_a_list_of_layers, other=nn.Linear(3, 5))
def test_a_change_to_a_list_of_layers(net, x):
    net.order.reverse()
    return net.order[0](x) - net.order[1](x)


def double(layer, args, output):
    return 2 * output


@like_one_device("forward adds a hook", is_set_up=False)
def test_a_hook_that_forward_adds(net, x):
    if not net.is_set_up:
        net.lin.register_forward_hook(double)
        net.is_set_up = True
    return net.lin(x)


def with_gains_by_layer(net):
    gains = {net.lin: 3}
    net.lin.register_forward_hook(lambda layer, args, output: output * gains.get(layer, 1))


@like_one_device("gains knows submodules", setup=with_gains_by_layer)
def test_a_hook_that_looks_its_layer_up(net, x):
    return net.lin(x)


@like_one_device("can use self.clock", setup=lambda net: setattr(net, "clock", itertools.count(1)))
def test_an_iterator(net, x):
    return net.lin(x) * next(net.clock)


@like_one_device("they cannot take turns", options={"sync_batchnorm": True}, norm=nn.BatchNorm1d(3), clock={"steps": 0})
def test_shared_state_in_lanes_that_must_meet(net, x):
    net.clock["steps"] += 1
    return net.lin(net.norm(x)) * net.clock["steps"]


@like_one_device("assign different", lambda _: (randn(8, 3), [*"abcdefgh"]), options={"in_dims": (0, "items")})
def test_an_item_left_on_the_module(net, x, names):
    net.last = names[-1]
    return net.lin(x)


# Backward


class Centred(torch.autograd.Function):
    """Each row gets the mean of the rows' gradients."""

    @staticmethod
    def forward(ctx, h, bias):
        return h + bias

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.mean(0)


@like_one_device("CentredBackward takes a statistic")
def test_a_function_whose_backward_averages(net, x):
    return Centred.apply(net.lin(x), net.lin.bias)


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, log):
        ctx.log = log
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.log.passes += 1
        return grad, None


@like_one_device("the backward of an autograd Function writes", log=Box(passes=0))
def test_a_function_whose_backward_counts(net, x):
    return Counted.apply(net.lin(x), net.log)


def with_a_backward_hook(net):
    net.act.register_full_backward_hook(lambda layer, grads, _: (grads[0] / grads[0].norm(),))


@like_one_device("a module has a backward hook", setup=with_a_backward_hook, act=nn.Tanh())
def test_a_modules_backward_hook(net, x):
    return net.act(net.lin(x))


# Outputs


@like_one_device("it is a statistic of the batch")
def test_an_output_that_is_an_extreme(net, x):
    return net.lin(x).amax(0)


@like_one_device("its rows are numbered")
def test_an_output_of_row_numbers(net, x):
    return net.lin(x), torch.arange(len(x), device=x.device)


@like_one_device("it depends on the batch size")
def test_an_output_that_is_a_function_of_the_batch_size(net, x):
    return net.lin(x), len(x) - 1


# The call as a whole


@like_one_device("whole_batch asks for it", labelled, options={"whole_batch": True}, norm=nn.BatchNorm1d(5))
def test_the_option(net, x, labels):
    return F.cross_entropy(net.norm(net.lin(x)), labels)


@like_one_device("no argument has a tensor to cut", lambda _: (randn(8, 3).tolist(),))
def test_a_batch_that_is_no_tensor(net, samples):
    return net.lin(net.lin.weight.new_tensor(samples))


@like_one_device("on replicas it raises ValueError at test_stops.py:")
def test_an_error_on_replicas_only(net, x):
    if "[8, 3]" not in repr(x.shape):
        raise ValueError("The batch must have eight rows.")
    return net.lin(x)


@like_one_device("the loss asks for it")
def test_a_request_from_dpfasts_own_code(net, x):
    watch.require_whole_batch("the loss asks for it")
    return net.lin(x)


def test_another_wrapper_inside_forward():
    layer = linear(3, 5)
    inner, x = wrap(layer, 2), randn(8, 3)
    model = wrap(build(lambda net, x: inner(x)))
    assert_close(model(x), layer(x))
    assert "forward calls another wrapper" in str(model.report().ran_once)


@like_one_device("another path each time", lambda _: (randn(8, 3), torch.arange(8).to(HOME)), calls=1)
def test_more_overruled_branches_than_there_are_tries(net, x, places):
    h = net.lin(x)
    for _ in range(12):
        h = h.sin() if (places == 7).any() else h
    return h
