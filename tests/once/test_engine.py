"""Calls that run once work with all that a forward may use, and their tensors stay on the lanes."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast import kernels
from dpfast.once import engine
from tests import vgpu
from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, loss_of, randn, wrap
from tests.watch.trials import Box, build, compare, labelled, like_one_device, rows, table

MIXES = "statistic of the batch"


def centred(net, x):
    h = net.lin(x)
    return (h - h.mean(0)).tanh()


def assert_spread(model):
    report = model.report()
    assert report.ran_once
    assert report.joined == []
    assert " alone" not in str(report)


def twins(forward=centred, count=4, **state):
    return wrap(build(forward, **state), count), build(forward, **state)


def test_keyword_and_nested_arguments():
    def forward(net, batch, *, extra, scale=1):
        return {"scores": [centred(net, batch["views"][0] + extra.shift * scale)], "name": batch["name"]}

    model, bare = twins(forward)
    output = assert_same_step(
        model, bare, {"views": (randn(8, 3),), "name": "a"}, extra=Box(shift=randn(8, 3)), scale=2
    )
    assert output["name"] == "a"
    assert_spread(model)


@pytest.mark.parametrize("options", [{}, {"balance": [3, 1, 2, 1]}, {"balance": [0, 1, 1, 1]}, {"peer_access": False}])
def test_uneven_shards_and_batches_with_fewer_rows_than_lanes(options):
    def forward(net, x):
        return centred(net, x).squeeze().view(-1, 5)

    sizes = [7, 12, 3, 1]
    assert compare(lambda: build(forward), lambda call: (randn(sizes[call], 3),), len(sizes), **options).joined == []


def test_cpu_lanes():
    bare = build(centred).cpu()
    model = dpfast.FastDataParallel(copy.deepcopy(bare), ["cpu"] * 3)
    assert_same_step(model, bare, randn(7, 3).cpu().requires_grad_())
    assert_spread(model)


def test_with_no_extension():
    model, bare = twins()
    with kernels.use("torch"):
        assert_same_step(model, bare, randn(8, 3))
    assert_spread(model)


def test_an_argument_that_is_reshaped_in_place():
    (model, bare), x = twins(lambda net, x: centred(net, x.unsqueeze_(1))), randn(8, 3)
    assert_close(model(x), bare(copied := x.view(8, 3).clone()), **EXACT)
    assert_close(x, copied)


def with_a_scale(_):
    x = randn(8, 3)
    x.scale = 3
    return (x,)


@like_one_device(MIXES, with_a_scale)
def test_an_arguments_attributes(net, x):
    return centred(net, x) * getattr(x, "scale", 1)


def test_a_method():
    model, bare = twins(lambda net, x: x)
    model.module.encode, x = functools.partial(centred, model.module), randn(8, 3)
    assert_close(model.method("encode")(x), centred(bare, x), **EXACT)
    assert_spread(model)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradients(mode):
    def forward(net, x):
        h = net.norm(centred(net, x).transpose(1, 2)).transpose(1, 2)
        h[:, 0] += 1
        net.code.lerp_(h.mean((0, 1)), 0.5)
        return F.scaled_dot_product_attention(h, h, h) + net.code

    model, bare = twins(forward, norm=nn.BatchNorm1d(5).eval(), code=torch.zeros(5))
    for x in randn(2, 8, 4, 3):
        with mode():
            assert_close(model(x), bare(x), **EXACT)
    assert_spread(model)


def test_a_transformer_keeps_its_fast_path_which_blanks_the_padding():
    def forward(net, x, padding):
        return net.encoder(x - x.mean(0), src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model, bare = twins(forward, encoder=nn.TransformerEncoder(layer, 1))
    model.cpu(), bare.cpu()
    model = dpfast.FastDataParallel(model.module, ["cpu"] * 2).eval()
    x, padding = randn(4, 3, 4).cpu(), torch.arange(3) >= torch.tensor([[3], [1], [2], [3]])
    with torch.no_grad():
        assert_close(model(x, padding), bare.eval()(x, padding), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    model, bare = (own.float() for own in twins(lambda net, x: centred(net, x).softmax(1) @ net.lin.weight))
    x, outputs = randn(8, 3).float(), []
    for own in (model, bare):
        with torch.autocast(HOME.type, dtype):
            outputs.append(own(x))
        loss_of(outputs[-1].float()).backward()
    # Each lane rounds its term of a sum to the dtype.
    assert_close((outputs[0], grads(model)), (outputs[1], grads(bare)), rtol=0, atol=4 * torch.finfo(dtype).eps)
    assert_spread(model)


@pytest.mark.virtual
def test_each_lane_casts_its_own_weights():
    model, x = wrap(build(deep, layers=LAYERS).float()), randn(8, 3).float()
    copies = []
    for casts in (False, False, True, True):
        with vgpu.trace() as trace, torch.autocast("cuda", enabled=casts):
            model(x)
        copies.append(trace.counters["copies 0>1"])
    assert copies[3] == copies[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_each_lanes_dropout_and_batchnorm(reentrant):
    def forward(net, x, saves):
        block = lambda h: net.head(F.dropout(net.norm(h)) - h.mean(0))  # noqa: E731
        return checkpoint(block, net.lin(x), use_reentrant=reentrant) if saves else block(net.lin(x))

    results, x = [], randn(16, 3)
    for saves in (True, False):
        model = wrap(build(forward, norm=nn.BatchNorm1d(5), head=nn.Linear(5, 2)))
        loss_of(output := model(x, saves)).backward()
        results.append((output, grads(model)))
        assert_spread(model)
    assert_close(*results, **EXACT)


@pytest.mark.parametrize("is_plain", [False, True], ids=["is joined later", "is large and plain"])
def test_a_checkpoint_repeats_the_dropout_of_an_input_that(is_plain):
    def forward(net, x):
        h = x.flip(0)[::2] if is_plain else x * 1
        output = checkpoint(lambda own: F.dropout(net.lin(own)), h, use_reentrant=False)
        return output, h[0]

    model = wrap(build(forward))
    output, _ = model(randn(8, 1024 if is_plain else 4, 3))
    output.sum().backward()
    assert_close(model.module.lin.bias.grad, 2 * (output != 0).sum((0, 1)).double(), **EXACT)


def test_a_checkpoint_may_put_a_statistic_under_a_buffer():
    def block(net, x):
        with torch.no_grad():
            net.code.data = x.sum(0)
        return net.lin(x).sin()

    for reentrant in (False, True):
        forward = functools.partial(checkpoint, block, use_reentrant=reentrant)
        compare(lambda own=forward: build(own, code=table(3)), lambda _: (randn(8, 3).requires_grad_(),))


def test_each_row_has_its_own_dropout_in_each_call():
    model = wrap(Function(lambda net, x: F.dropout(x) * x.mean()))
    masks = torch.cat([model(torch.ones(8, 64, device=HOME)) for _ in range(2)])
    assert len(masks.unique(dim=0)) == 16


def penalised(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
    loss_of(slope).backward()
    return slope, x.grad, grads(model)


def test_double_backward():
    (model, bare), x = twins(), randn(7, 3)
    assert_close(penalised(model, x), penalised(bare, x), **EXACT)
    assert_spread(model)


@like_one_device(MIXES)
def test_a_gradient_penalty_inside_forward(net, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(centred(net, x).sum(), x, create_graph=True)[0].norm(dim=1)


def normalised(net, x):
    """`net.shards` is the number of pieces that get their own statistics."""
    h = centred(net, x)
    return torch.cat([net.norm(own) for own in h.chunk(net.shards)]) if net.shards else net.norm(h)


@pytest.mark.parametrize("options", [{}, {"sync_batchnorm": True}])
@pytest.mark.parametrize("affine", [False, True])
def test_double_backward_through_batchnorm(options, affine):
    norm, x = nn.BatchNorm1d(5, affine=affine), randn(15, 3)
    model = wrap(build(normalised, norm=norm, shards=0), **options)
    bare = build(normalised, norm=norm, shards=0 if options else 4)
    assert_close(penalised(model, x), penalised(bare, x), **EXACT)
    assert_spread(model)


@pytest.mark.cuda
def test_activations_that_are_saved_on_the_cpu_make_batchnorm_see_all_rows():
    model, bare = twins(normalised, norm=nn.BatchNorm1d(5), shards=0)
    with torch.autograd.graph.save_on_cpu():
        assert_same_step(model, bare, randn(16, 3))
    assert " alone" not in str(model.report())


@pytest.mark.cuda
def test_streams_of_the_callers_own():
    model, bare = twins()
    x = randn(8, 3)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(model.device_ids[1])), torch.cuda.stream(torch.cuda.Stream(HOME)):
        assert_same_step(model, bare, x)


# Ops


@like_one_device(args=rows(6, 4, 3))
def test_writes_through_views(net, x):
    h = centred(net, x).clone()
    h[:, 1].mul_(2)
    view = h.transpose(1, 2)
    h[1:3] = 0  # joins them all
    view[:, 0] += 1
    return h, view


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h.unsqueeze_(1).transpose_(0, 2).squeeze_(1),
        lambda h: (h.var(0), h.std((0, 1), correction=0, keepdim=True), *torch.var_mean(h), *torch.std_mean(h, -2)),
        lambda h: (h.norm(dim=0), F.normalize(h, dim=0), h / h.norm()),
        lambda h: h.view(4, -1, 5).var(0),
        lambda h: F.cross_entropy(h, h.argmin(1), h.new_tensor([1, 2, 3, 4, 5]), ignore_index=2),
        lambda h: h[torch.arange(len(h)), h.argmax(1)],
        lambda h: h.new_ones(2, 5).index_add_(0, (h[:, 0] > 0).long(), h, alpha=2),
        lambda h: h.new_ones(2, 5).scatter_add(0, (h > 0).long(), h),
        lambda h: h.mean(0).expand(2, 5)[(h[:, 0] > 0).long()] * h,
        lambda h: F.embedding_bag((h > 0).long(), h.mean(0).expand(2, 5).cumsum(0), mode="mean"),
        lambda h: F.embedding_bag((h > 0).long(), h.mean(0).expand(2, 5).cumsum(0), mode="sum", per_sample_weights=h),
    ],
)
def test_an_op_that_joins_nothing(function):
    def forward(net, x):
        return function(net.lin(x))

    assert compare(lambda: build(forward), rows(16, 3), whole_batch=True).joined == []


@like_one_device(args=lambda call: (randn(8, 3), call), calls=3)
def test_a_result_whose_shape_depends_on_values(net, x, call):
    return centred(net, x)[:, torch.arange(5, device=x.device) < 2 * call]


@like_one_device(MIXES, shift=table(5))
def test_a_plain_tensor_that_changes_between_two_uses(net, x):
    h = net.lin(x) + net.shift
    net.shift.data.add_(1)
    h = h + net.shift
    torch._foreach_mul_([net.shift.data], 3)
    h = h + net.shift
    net.shift.data = net.shift * 2
    return h + net.shift + centred(net, x)


@like_one_device(MIXES, args=rows(8, 3))
def test_complex_numbers(net, x):
    spectrum = torch.fft.rfft(centred(net, x))
    return (spectrum * spectrum.conj() * torch.fft.rfft(net.lin.bias).conj()).real


@like_one_device(args=labelled, words=nn.Embedding(5, 5, sparse=True))
def test_a_sparse_gradient(net, x, words):
    return centred(net, x) * net.words(words)


@like_one_device(MIXES)
def test_copies_and_text_of_a_spread_tensor(net, x):
    h = centred(net, x).detach()
    return copy.deepcopy(h), pickle.loads(pickle.dumps(h)), h.tolist(), repr(h), torch.from_dlpack(h.cpu())


def test_a_jagged_tensor_of_the_rows():
    def forward(net, x):
        jagged = torch.nested.as_nested_tensor(list(centred(net, x)), layout=torch.jagged)
        return net.head(jagged).sin().values()

    compare(lambda: build(forward, head=nn.Linear(5, 2)), rows(8, 2, 3))


AFTER_A_CUT = {
    "it is returned": lambda net, h, e: e,
    "it goes back": lambda net, h, e: h.index_put((torch.arange(len(e), device=h.device),), e),
    "it meets the rows": lambda net, h, e: h @ e.T,
    "it meets another": lambda net, h, e: e[:, None] * net.head(h[:9]).sin()[None],
    "it meets its like": lambda net, h, e: e.sin() * net.head(h[1:].flip(0)),
    "it is pooled": lambda net, h, e: [e.mean(0), e.std(0), e.amax(0), F.mse_loss(e, e.detach().exp())],
    "it is folded": lambda net, h, e: net.head(torch.cat([e, -e], 1).view(-1, 5)).cumsum(0).tanh(),
    "it is written": lambda net, h, e: e.mul_(2).relu_() + e[1:2],
    "it is normalised": lambda net, h, e: F.batch_norm(e, None, None, training=True) + F.layer_norm(e, (5,)),
    "it attends": lambda net, h, e: F.scaled_dot_product_attention(*[e[:, None, :, None].repeat(1, 2, 1, 8)] * 3),
    "it has labels": lambda net, h, e: F.cross_entropy(e, h[1:].argmax(1)),
}


@pytest.mark.parametrize("case", AFTER_A_CUT)
def test_a_layer_cuts_a_number_of_rows_that_the_lanes_do_not_divide(case, monkeypatch):
    def forward(net, x):
        expert = net.head((h := centred(net, x))[1:] * 2)
        sizes.append([len(part) for part in getattr(expert, "parts", ())])
        return AFTER_A_CUT[case](net, h, expert)

    sizes = []
    monkeypatch.setattr(engine, "RECUT_BYTES", 1)
    compare(lambda: build(forward, head=nn.Linear(5, 5)), rows(12, 3))
    assert sizes[-1] == [3, 3, 3, 2]


def test_a_leaf_that_forward_returns_can_be_differentiated_by():
    def forward(net, x):
        return centred(net, x := x.detach().requires_grad_()), x

    results, x = [], randn(8, 3)
    for model in twins(forward):
        output, leaf = model(x)
        (slope,) = torch.autograd.grad(output.sin().sum(), leaf, create_graph=True)
        slope.square().sum().backward()
        results.append([own.detach().cpu() for own in (leaf, slope, leaf.grad, *grads(model).values())])
    assert_close(*results, **EXACT)


@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_an_output_keeps_its_attributes(outputs):
    def forward(net, x):
        h = centred(net, x)
        h.unit, h.before = "metres", net.lin(x)
        return h

    x = randn(8, 3)
    found, wanted = wrap(build(forward), outputs=outputs)(x), build(forward)(x)
    assert found.unit == "metres"
    assert_close([found.cpu(), found.before.cpu()], [wanted.cpu(), wanted.before.cpu()], **EXACT)


# Losses


@pytest.mark.parametrize(
    ("loss", "pool"),
    [
        (lambda h, y: F.cross_entropy(h, y), torch.mean),
        (lambda h, y: F.cross_entropy(h, y) + 0.1 * h.mean(0).square().sum(), torch.mean),
        (lambda h, y: (h * (y > 1)[:, None]).sum() / (y > 1).sum(), torch.mean),
        (lambda h, y: F.cross_entropy(h, y, reduction="sum"), torch.sum),
        (lambda h, y: (h.argmax(1) == y).sum(), torch.sum),
    ],
)
def test_a_loss_comes_back_once_for_each_lane(loss, pool):
    (model, bare), batch = twins(lambda net, x, y: loss(centred(net, x), y)), labelled(0)
    losses = model(*batch)
    assert losses.shape == (4,)
    assert_close(pool(losses), bare(*batch), **EXACT)


def test_any_other_number_comes_back_once():
    model, bare = twins(lambda net, x: (centred(net, x).max(), centred(net, x).std()))
    assert_same_step(model, bare, randn(8, 3))


class Hebbian(torch.autograd.Function):
    """Its backward updates the weight."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        before = grad @ ctx.weight
        ctx.weight.data.sub_(0.1 * grad.T @ ctx.x)
        after = grad @ ctx.weight
        ctx.weight.data.mul_(0.9)
        return before + after, None


@like_one_device(once=MIXES, head=nn.Linear(5, 5))
def test_backward_sees_what_a_functions_backward_has_written_to_a_weight(net, x):
    return Hebbian.apply(net.head(centred(net, x)), net.head.weight)


def test_canary_in_function_backward():
    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: seen.append(dpfast._torch.in_function_backward()) or grad)

    seen, x = [], torch.ones((), requires_grad=True) * 2
    x.register_hook(lambda _: seen.append(dpfast._torch.in_function_backward()))
    Noting.apply(x).backward()
    assert seen == [True, False]


# Gradients


def deep(net, x):
    h = centred(net, x)
    for layer in (*net.layers, net.layers[0]):
        h = layer(h).tanh()
    return h


LAYERS = nn.ModuleList(nn.Linear(5, 5) for _ in range(10))


@pytest.mark.virtual
def test_small_gradients_travel_together():
    model, bare = twins(deep, layers=LAYERS)
    assert_same_step(model, bare, x := randn(8, 3))
    loss = loss_of(model(x))
    with vgpu.trace() as trace:
        loss.backward()
    assert trace.counters["copies 1>0"] <= 3
    assert_close(grads(model), {name: 2 * grad for name, grad in grads(bare).items()}, **EXACT)


def test_hooks_on_weights_and_autograd_grad_get_the_whole_gradient():
    results, x = [], randn(8, 3)
    for model in twins(deep, layers=LAYERS):
        seen, weights = {}, list(model.parameters())
        weights[2].register_hook(lambda grad, seen=seen: seen.update(given=grad.clone()))
        weights[3].register_post_accumulate_grad_hook(lambda own, seen=seen: seen.update(stored=own.grad.clone()))
        loss = loss_of(model(x))
        returned = torch.autograd.grad(loss, weights, retain_graph=True)
        loss.backward()
        assert {type(own) for own in (*returned, *grads(model).values())} == {torch.Tensor}
        results.append((seen, returned, grads(model)))
    assert_close(*results, **EXACT)


def test_a_hook_in_backward_finds_the_gradients_of_later_layers():
    def forward(net, x):
        h = centred(net, x)
        h.register_hook(lambda _: net.found.append(net.head.bias.grad.clone()))
        return net.head(h)

    compare(lambda: build(forward, head=nn.Linear(5, 2), found=[]), rows(8, 3))


def test_two_calls_and_one_backward():
    (model, bare), batches = twins(), randn(2, 8, 3)
    for own in (model, bare):
        loss_of([own(x) for x in batches]).backward()
    assert_close(grads(model), grads(bare), **EXACT)


def test_a_loss_on_what_a_hook_has_kept():
    results, x = [], randn(8, 3)
    for model in twins():
        kept = []
        getattr(model, "module", model).lin.register_forward_hook(lambda *given, kept=kept: kept.append(given[2]))
        loss_of([model(x), kept[0][:3], kept[0].T @ kept[0]]).backward()
        results.append((kept, grads(model)))
    assert_close(*results, **EXACT)


def test_an_input_that_another_layer_has_made():
    results, x = [], randn(8, 3)
    for model in twins():
        torch.manual_seed(1)
        before = linear(3, 3)
        loss_of(model(before(x))).backward()
        results.append(grads(before))
    assert_close(*results, **EXACT)


def test_canary_next_accumulators():
    order, x = [], torch.ones(1, requires_grad=True)
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: order.append("weight"))
    (early := x.sin()).register_hook(lambda _: order.append("earlier layer"))

    def put_off(_):
        priority, (node,) = dpfast._torch.next_accumulators()
        assert priority > 0
        dpfast._torch.set_priority(node, dpfast._torch.LAST)
        order.append(node.variable is weight)

    (output := early * weight).grad_fn.register_prehook(put_off)
    output.backward()
    assert order == [True, "earlier layer", "weight"]


def test_canary_stores_gradients():
    seen, x = [], torch.ones(1, requires_grad=True)
    (y := x.sin()).register_hook(lambda _: seen.append(dpfast._torch.stores_gradients()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [False, True]


@like_one_device(once=False)
def test_a_distance_between_rows_needs_no_call_that_runs_once(net, x):
    return F.pairwise_distance(h := net.lin(x), h.sin(), p=3)
