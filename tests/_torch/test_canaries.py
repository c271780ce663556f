"""Each private API still means what dpfast takes it to mean. One that fails here shows what a new torch has changed."""

import dataclasses
import gc
import sys
import threading
import time
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dpfast import _torch
from dpfast._torch.operators import schema_of
from tests.machine import lanes


class Spy(torch.autograd.Function):
    """Calls `forward()` in its forward and `backward(node)` in its backward."""

    @staticmethod
    def forward(ctx, x, backward=lambda node: None, forward=lambda: None):
        ctx.backward = backward
        forward()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.backward(ctx)
        return grad, None, None


def spy(x, backward=lambda node: None, forward=lambda: None):
    return Spy.apply(x, backward, forward)


def leaf():
    return torch.ones((), requires_grad=True)


def test_canary_set_priority():
    order = []
    ends = [spy(leaf(), lambda _, name=name: order.append(name)) for name in ("first", "middle", "last")]
    _torch.set_priority(ends[0].grad_fn, _torch.FIRST)
    _torch.set_priority(ends[2].grad_fn, _torch.LAST)
    torch.stack(ends).sum().backward()
    assert order == ["first", "middle", "last"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_canary_tensor_check(mode):
    def made(device=None):
        return torch.zeros(2, 2, dtype=torch.complex64, device=device)

    tensor = made()
    unlike = [made().t(), made()[:1], made().cdouble(), made().conj(), made().requires_grad_(), made("meta")]
    unlike += [made()._neg_view(), made().to_sparse(), nn.Parameter(made(), False)]
    alike, reference = made(), weakref.ref(tensor)
    with mode():
        check = _torch.tensor_check([tensor])
        del tensor
        assert reference() is None
        assert check(alike)
        assert not any(map(check, unlike))
        assert _torch.tensor_check([])()


def test_canary_will_run():
    seen, other = [], spy(leaf())
    inner = spy(leaf())
    spy(inner, lambda _: seen.extend(_torch.will_run(end.grad_fn) for end in (inner, other))).backward()
    assert seen == [True, False]


def test_canary_priority():
    first = leaf() * 2
    assert _torch.priority(first.grad_fn) < _torch.priority(spy(first).grad_fn) < _torch.FIRST


def test_canary_asked_edges():
    seen, first = [], leaf() * 2
    second = first * 2
    end = spy(second, lambda _: seen.append(_torch.asked_edges()))
    torch.autograd.grad(end, [first, torch.autograd.graph.get_gradient_edge(second)], retain_graph=True)
    end.backward()
    assert seen == [{(first.grad_fn, 0), (second.grad_fn, 0)}, set()]


def test_canary_keeps_graph():
    seen = []
    end = spy(leaf(), lambda _: seen.append(_torch.keeps_graph()))
    end.backward(retain_graph=True)
    end.backward()
    assert seen == [True, False]


def test_canary_after_backward():
    x, seen = leaf(), []
    spy(x * 2, lambda _: _torch.after_backward(lambda: seen.append(x.grad.item()))).backward()
    assert seen == [2]


def test_canary_in_ddp(monkeypatch):
    assert not _torch.in_ddp()
    monkeypatch.setattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", object())
    assert _torch.in_ddp()  # tests/test_distributed.py has the real thing


def test_canary_in_function_forward():
    seen = []
    spy(leaf(), forward=lambda: seen.append(_torch.in_function_forward()))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(_torch.in_function_forward())
    assert seen == [True, False, False]


def test_canary_inference_mode():
    with _torch.inference_mode():
        assert torch.ones(1).is_inference()
        with _torch.inference_mode(False):
            assert torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()


def test_canary_is_profiling():
    with torch.autograd.profiler.profile():
        assert _torch.is_profiling()
    assert not _torch.is_profiling()


def test_canary_autograd_state():
    ids = []
    for _ in range(2):
        spy(leaf(), lambda _: ids.append(_torch.backward_id())).backward()
    assert len({-1, *ids}) == 3
    assert _torch.backward_id() == -1

    transformed = [_torch.in_transform()]
    torch.vmap(lambda x: transformed.append(_torch.in_transform()) or x)(torch.ones(2))
    with forward_ad.dual_level():
        transformed.append(_torch.in_transform())
    assert transformed == [False, True, True]

    hooks, own = [], (lambda x: x, lambda x: x)
    checkpoint(lambda x: hooks.append(_torch.saved_tensor_hooks()) or x.sin(), leaf(), use_reentrant=False)
    with torch.autograd.graph.saved_tensors_hooks(*own):
        with _torch.no_saved_tensor_hooks():
            assert _torch.saved_tensor_hooks() is None
        assert _torch.saved_tensor_hooks() == own
    assert _torch.is_checkpoint_hook(hooks[0][0])
    assert not _torch.is_checkpoint_hook(own[0])


def test_canary_mode_stacks():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append("function")
            return func(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append("operator")
            return func(*args, **kwargs or {})

    def work():
        with _torch.pushed_modes(*modes):
            x.neg()
        x.neg()

    x = torch.ones(1)
    with Functions(), Operators():
        modes = _torch.torch_modes()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == ["function", "operator"]


def test_canary_observing():
    seen, x = [], torch.ones(2)

    def note(func, args, kwargs):
        seen.append(func)
        return func(*args, **kwargs)

    with _torch.pushed_modes([_torch.FunctionMode(note)], [_torch.operator_mode(note)]):
        x.neg()
        with _torch.no_functions():
            x.sin()
    assert seen == [torch.Tensor.neg, torch.ops.aten.neg.default, torch.ops.aten.sin.default]

    class Below(torch.Tensor):
        __torch_function__ = _torch.plain_functions()

    assert type(x.as_subclass(Below).neg()) is torch.Tensor


def test_a_mode_sees_inside_an_operator_whose_kernel_is_called_directly():
    seen, x = [], torch.ones(2)
    with torch.library._scoped_library("dpfast_canary", "DEF") as library:
        library.define("opposite(Tensor x) -> Tensor")
        library.impl("opposite", lambda x: x.neg(), "CompositeExplicitAutograd")
        with _torch.operator_mode(lambda op, args, kwargs: seen.append(op) or op(*args, **kwargs)):
            result = _torch.run_kernel(torch.ops.dpfast_canary.opposite.default, x.device, [x], {})
    assert (seen, result.tolist()) == ([torch.ops.aten.neg.default], [-1, -1])


def test_canary_is_accumulating():
    x, seen = leaf(), []
    x.register_post_accumulate_grad_hook(lambda _: seen.append(_torch.is_accumulating()))
    spy(x, lambda node: seen.extend([_torch.function_of(node), _torch.is_accumulating()])).backward()
    assert seen == [Spy, False, True]


def test_canary_redispatching():
    aten, seen, x = torch.ops.aten, [], torch.ones(2, 2)
    assert [_torch.is_composite(op) for op in (aten.matmul.default, aten.mm.default)] == [True, False]
    with _torch.operator_mode(lambda op, args, kwargs: seen.append(op) or op(*args, **kwargs)):
        _torch.decompose(aten.matmul.default, (x, x), {})
        with _torch.no_dispatch():
            x.neg()
    assert seen == [aten.mm.default]


def test_canary_schemas():
    aten = torch.ops.aten
    assert schema_of(aten.add_.Tensor) == ({"self": None, "other": None, "alpha": 1}, ("self",), False, "Tensor")
    assert schema_of(aten.neg.out)[1:] == (("out",), True, "out")
    assert schema_of(aten.t.default)[1:] == ((), False, "default")  # a view is no write


def compiled(function, graphs):
    torch.compiler.reset()
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)


def test_canary_compiling():
    graphs = []

    @_torch.never_compiled
    def inner(x):
        return _torch.under_compiler(), _torch.call_as_caller_would(lambda y: y.cos(), [x.sin()], {})

    assert not inner(leaf())[0]
    assert compiled(lambda x: inner(x), graphs)(leaf())[0]
    assert [("sin" in graph.code, "cos" in graph.code) for graph in graphs] == [(False, True)]


def test_compiled_functions_and_modules_are_recognised():
    module = nn.Tanh()
    assert _torch.is_compiled(compiled(lambda x: x, []))
    assert not _torch.is_compiled(torch.compiler.disable(lambda x: x))
    assert _torch.uncompiled(compiled(module, [])) is _torch.uncompiled(module) is module


def test_the_frame_of_a_compiled_function_is_recognised():
    frames, function, x = [], compiled(lambda x: x + 1, []), leaf()
    with torch.compiler.set_stance("force_eager"):
        sys.settrace(lambda frame, *_: frames.append((frame.f_globals["__name__"], frame.f_code.co_name)))
        try:
            function(x)
        finally:
            sys.settrace(None)
    assert [frame for frame in frames if _torch.is_compiler_entry(*frame)] == frames[:1]


def test_canary_compile_budget():
    graphs = []
    function = compiled(lambda x, text: x + len(text), graphs)
    with _torch.compile_budget(2):
        for count in range(10):  # the stock limit is 8
            function(leaf(), "a" * count)
    assert len(graphs) == 10


def test_canary_has_compiled():
    compiled(lambda x: x + 1, [])(leaf())
    assert _torch.has_compiled()


def test_canary_module_fields():
    module = nn.Sequential(nn.BatchNorm1d(2))
    fields = vars(module[0])
    assert list(fields[_torch.PARAMETERS]) == ["weight", "bias"]
    assert "running_mean" in fields[_torch.BUFFERS]
    assert vars(module)[_torch.CHILDREN] == {"0": module[0]}
    for register, field in [
        (module.register_forward_hook, _torch.FORWARD_HOOKS),
        (module.register_forward_pre_hook, _torch.FORWARD_PRE_HOOKS),
        (module.register_full_backward_hook, _torch.BACKWARD_HOOKS),
        (module.register_full_backward_pre_hook, _torch.BACKWARD_PRE_HOOKS),
    ]:
        register(print)
        assert list(vars(module)[field].values()) == [print]
    assert vars(nn.GRU(1, 1)).keys() >= _torch.RNN_CACHES
    assert not any(map(_torch.replicates_itself, (nn.Linear, nn.GRU)))


def test_the_base_classes_cover_their_kinds_and_no_others():
    classes = {name: cls for name, cls in vars(nn).items() if isinstance(cls, type) and not name.startswith("Lazy")}
    for base, word in ((_torch.BatchNorm, "BatchNorm"), (_torch.Dropout, "Dropout")):
        assert [name for name, cls in classes.items() if issubclass(cls, base) != (word in name)] == []


def test_canary_has_global_hooks():
    with nn.modules.module.register_module_forward_hook(print):
        assert _torch.has_global_hooks()
    assert not _torch.has_global_hooks()


def test_canary_tensor_fields():
    x = leaf()
    assert not any(_torch.graph_and_hooks(x))
    x.register_hook(print)
    x.register_post_accumulate_grad_hook(print)
    assert list(map(bool, _torch.graph_and_hooks(x))) == [False, True, True]
    before = _torch.version(x)
    x.detach().add_(1)
    assert _torch.version(x) > before


def test_canary_unflatten():
    flat = torch.arange(9.0)
    views = _torch.unflatten(flat, [torch.empty(2, device="meta"), torch.empty(2, 3, device="meta")])
    flat += 1
    assert [view.tolist() for view in views] == [[1, 2], [[3, 4, 5], [6, 7, 8]]]


def test_canary_no_view_tracking():
    whole = torch.zeros(2, 3)
    with _torch.no_view_tracking():
        first, second = whole.unbind()
    first.add_(1)
    assert whole.sum() == 3
    assert (first._base, _torch.versions([whole, first, second])) == (None, [0, 1, 0])


def test_canary_storage_users():
    x = torch.ones(2)
    storage = x.untyped_storage()
    idle = _torch.storage_users(storage)
    saved = x.data * leaf()
    assert _torch.storage_users(storage) > idle
    del saved
    assert _torch.storage_users(storage) == idle


def test_a_storage_keeps_its_id():
    tensors = [torch.ones(2) for _ in range(50)]
    ids = list(map(_torch.storage_id, tensors))
    gc.collect()
    assert len(set(ids)) == 50
    assert [_torch.storage_id(tensor[1:]) for tensor in reversed(tensors)] == ids[::-1]


def test_canary_borrowed():
    x = torch.ones(4)[1:]
    idle = _torch.storage_users(x.untyped_storage())
    alias = _torch.borrowed(x)
    assert alias.data_ptr() == x.data_ptr()
    assert _torch.storage_users(x.untyped_storage()) == idle


def test_canary_is_lazy_value():
    assert _torch.is_lazy_value(torch._efficientzerotensor(2))
    assert not _torch.is_lazy_value(torch.zeros(2))


def test_canary_is_dense():
    x = torch.ones(2, 3, 4)
    assert all(map(_torch.is_dense, (x, x.permute(2, 0, 1), x[:1].mT, x[:0, ::2])))
    assert not any(map(_torch.is_dense, (x[..., ::2], x[:, :2], x[:1].expand(2, 3, 4))))


def test_canary_pytree_node():
    box = dataclasses.make_dataclass("Box", ["item"])
    assert _torch.pytree_node(box) is None
    _pytree.register_pytree_node(box, lambda value: ([value.item], None), lambda items, _: box(*items))
    node = _torch.pytree_node(box)
    assert node.unflatten_fn(*node.flatten_fn(box(3))) == box(3)


def test_distributions_keep_their_fields():
    loc = torch.zeros(5, 2)
    for distribution in (
        torch.distributions.MultivariateNormal(loc, torch.eye(2)),
        torch.distributions.LowRankMultivariateNormal(loc, torch.ones(2, 1), torch.ones(2)),
    ):
        fields = _torch.distribution_fields(distribution)
        assert fields[_torch.BATCH_SHAPE] == (5,)
        assert all(len(value) == 5 for name, value in fields.items() if name.startswith("_unbroadcasted"))


def test_canary_copy_each():
    targets = [torch.zeros(2), torch.zeros(1, 2, dtype=torch.float64)]
    _torch.copy_each(targets, [torch.ones(2), torch.full((1, 2), 2.0)])
    assert [target.tolist() for target in targets] == [[1, 1], [[2, 2]]]


@pytest.fixture
def side():
    """A stream of its own on the last GPU, which is not the current one where there are two."""
    device = lanes(2)[1]
    stream, previous = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    with torch.cuda.device(0):
        yield stream
        torch.cuda.set_stream(previous)


@pytest.mark.cuda
def test_canary_current_stream(side):
    with torch.cuda.stream(side):
        assert _torch.current_stream(side.device_index) == side
        assert _torch.current_stream(side.device_index) is _torch.current_stream(side.device_index)


@pytest.mark.cuda
def test_canary_raw_stream(side):
    with torch.cuda.stream(side):
        assert _torch.raw_stream(side.device_index) == side.cuda_stream


@pytest.mark.cuda
def test_canary_set_stream(side):
    _torch.set_stream(side)
    assert torch.cuda.current_stream() == side


@pytest.mark.cuda
def test_streams_are_set_without_their_devices(side):
    _torch.set_streams([side])
    assert (torch.cuda.current_stream(side.device), torch.cuda.current_device()) == (side, 0)


@pytest.mark.cuda
def test_canary_current_device(side):
    with torch.cuda.device(side.device):
        assert _torch.current_device() == side.device_index


@pytest.mark.cuda
def test_canary_restore_device(side):
    _torch.restore_device(side.device_index)
    assert torch.cuda.current_device() == side.device_index


@pytest.mark.cuda
def test_canary_launch_on(side):
    seen = []
    _torch.launch_on(side.device_index, lambda *args: seen.append((torch.cuda.current_device(), *args)), "a")
    assert seen == [(side.device_index, "a")]
    assert torch.cuda.current_device() == 0


@pytest.mark.cuda
def test_canary_leave_pool(side):
    def is_pooled():
        address = torch.empty(1, device=side.device).data_ptr()
        segments = [s for s in torch.cuda.memory_snapshot() if 0 <= address - s["address"] < s["total_size"]]
        return tuple(segments[0]["segment_pool_id"]) == pool

    pool = torch.cuda.graph_pool_handle()
    torch._C._cuda_beginAllocateToPool(side.device_index, pool)
    before = is_pooled()
    _torch.leave_pool(side.device_index, pool)
    assert (before, is_pooled()) == (True, False)


@pytest.mark.cuda
def test_canary_after_clearing_workspaces(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", torch._C._cuda_clearCublasWorkspaces)
    told = []
    _torch.after_clearing_workspaces(lambda: told.append(True))
    torch._C._cuda_clearCublasWorkspaces()
    assert told == [True]


@pytest.mark.cuda
def test_canary_bare_backward(side):
    started, finished = threading.Event(), []

    def slow(_):
        started.set()
        time.sleep(0.2)
        finished.append(threading.get_ident())

    thread = threading.Thread(target=spy(leaf().to(side.device), slow).backward)
    thread.start()
    started.wait()
    with torch.inference_mode():
        _torch.visit_autograd_threads([0, side.device_index])
    assert len(finished) == 1
    thread.join()
