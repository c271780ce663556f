"""Each way in which the virtual GPUs imitate a real one's strictness can be seen to act, and only when it should."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import vgpu
from tests.test_vgpu import capture

pytestmark = pytest.mark.virtual


def test_an_index_out_of_range_is_a_device_side_assert():
    vgpu.enforce("asserts")
    table, index = torch.ones(3, 3, device=1), torch.tensor([3], device=1)
    for misuse, fatal in [
        (lambda: F.embedding(index, table), True),
        (lambda: table[index], True),
        (lambda: table.gather(0, index[None]), True),
        (lambda: F.cross_entropy(table[:1], index), True),
        (lambda: table.sum(2), False),
        (lambda: table[3], False),
    ]:
        with vgpu.trace(expect_races=True) as trace, pytest.raises((IndexError, RuntimeError)):
            misuse()
        assert any("device-side assert" in race for race in trace.races) == fatal


def test_fused_optimizers_refuse_slices_with_gaps():
    dense, gaps = (nn.Parameter(torch.ones(2, width, device=1)[:, :4]) for width in (4, 8))
    dense.grad, gaps.grad = torch.ones(2, 2, 4, device=1)
    torch.optim.Adam([dense], fused=True).step()
    with pytest.raises(RuntimeError, match="same dtype, device, and layout"):
        torch.optim.Adam([gaps], fused=True).step()


@pytest.mark.without_rules("cublas")
def test_a_replay_needs_the_cublas_workspace_of_its_capture():
    vgpu.enforce("cublas")
    x, stream = torch.ones(4, 4, device=1), torch.cuda.Stream(1)
    stream.wait_stream(torch.cuda.current_stream(1))
    before = torch.cuda.memory_allocated(1)
    with torch.cuda.stream(stream):
        x @ x
    kept = torch.cuda.memory_allocated(1) > before  # from torch 2.16, each product takes one of its own
    graph, _ = capture(lambda: x @ x, stream=stream)
    graph.replay()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    with vgpu.trace(expect_races=True) as trace:
        graph.replay()
    assert any("cuBLAS's workspace" in race for race in trace.races) == kept
    assert kept or torch.__version__ >= "2.15"


def test_cublas_cannot_start_on_a_full_device():
    vgpu.enforce("cublas")
    x = torch.ones(4, 4, device=1)
    vgpu.set_memory([vgpu.GIB, torch.cuda.memory_reserved(1)])
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_ALLOC_FAILED"):
        x @ x


@pytest.mark.without_rules("attention")
def test_efficient_attention_has_the_gradients_of_the_plain_one():
    inputs = [torch.randn(2, 2, 8, 8, device=1, requires_grad=True) for _ in range(4)]
    plain = F.scaled_dot_product_attention(*inputs)
    vgpu.enforce("attention")
    efficient = F.scaled_dot_product_attention(*inputs)
    assert "Efficient" in efficient.grad_fn.name()
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), inputs)) for out in (efficient, plain)])


@pytest.mark.without_rules("cublas")
def test_attention_with_dropout_needs_both_passes_captured():
    vgpu.enforce("attention")
    x = torch.randn(1, 1, 8, 8, device=1, requires_grad=True)
    graph, out = capture(lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    graph.replay()
    with vgpu.trace(expect_races=True) as trace:
        out.sum().backward()
    assert any("bad pointer" in race for race in trace.races)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_rnn_dropout_repeats_only_after_a_restore(kind):
    vgpu.enforce("cudnn")
    rnn, x = kind(3, 8, 2, dropout=0.5, bidirectional=True).to(1), torch.randn(4, 2, 3, device=1)
    generator = torch.cuda.default_generators[1]
    state, offset = generator.get_state(), generator.get_offset()
    first = rnn(x)[0]
    generator.graphsafe_get_state().set_offset(offset)
    assert not torch.equal(rnn(x)[0], first)
    generator.set_offset(offset)
    assert torch.equal(rnn(x)[0], first)
    generator.set_state(state)
    assert torch.equal(rnn(x)[0], first)
    rnn.dropout = 1e-9
    packed = nn.utils.rnn.pack_padded_sequence(x, [4, 2])
    torch.testing.assert_close(rnn(packed)[1], copy.deepcopy(rnn).eval()(packed)[1])


def test_an_rnn_has_no_backward_in_eval_mode():
    vgpu.enforce("cudnn")
    out, _ = nn.GRU(3, 3).to(1).eval()(torch.randn(4, 2, 3, device=1))
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        out.sum().backward()


def test_tf32_rounds_the_factors_where_torch_allows_it(monkeypatch, request):
    x, one = torch.full((1, 1, 1), 1 + 2**-12, device=1), torch.ones(1, 1, 1, device=1)
    graph, captured = capture(lambda: F.conv1d(x, one))
    assert (F.conv1d(x, one).item(), (x @ one).item()) == (1, 1 + 2**-12)
    assert F.conv1d(x.double(), one.double()).item() == 1 + 2**-12
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    assert (F.conv1d(x, one).item(), (x @ one).item()) == (1 + 2**-12, 1)
    graph.replay()
    assert captured.item() == 1


def test_a_convolutions_last_bits_depend_on_the_batch_and_with_benchmark_on_the_thread(monkeypatch):
    layer, x = nn.Conv2d(8, 8, 3).to(1), torch.randn(4, 8, 6, 6, device=1)
    whole, part = layer(x)[:2], layer(x[:2])
    assert 0 < (whole - part).abs().max() < 1e-5
    exact = copy.deepcopy(layer).double()
    torch.autograd.backward([part.square().sum(), exact(x[:2].double()).square().sum()])
    for own, wanted in zip(layer.parameters(), exact.parameters(), strict=True):
        assert (own.grad - wanted.grad).norm() < 2e-3 * wanted.grad.norm()
    with ThreadPoolExecutor(1) as pool:
        for benchmark in (False, True):
            monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
            assert torch.equal(pool.submit(layer, x).result(), layer(x)) != benchmark


def test_batch_norms_input_gradient_takes_no_16_bit_weight():
    x, vector = torch.ones(2, 3, 2, dtype=torch.bfloat16, device=1), torch.ones(3, device=1)
    counts = torch.tensor([4], dtype=torch.int32, device=1)
    torch.batch_norm_backward_elemt(x, x, vector, vector, vector, vector, vector, counts)
    with pytest.raises(RuntimeError, match="expected scalar type"):
        torch.batch_norm_backward_elemt(x, x, vector, vector, vector.bfloat16(), vector, vector, counts)


def test_pinning_can_run_out_and_a_device_can_spill():
    vgpu.set_pinnable(0)
    with pytest.raises(RuntimeError, match="CUDA error: out of memory"):
        torch.empty(vgpu.GIB, dtype=torch.uint8, pin_memory=True)
    vgpu.set_memory([torch.cuda.memory_reserved(0)], spills=True)
    assert torch.empty(vgpu.GIB, dtype=torch.uint8, device=0).is_cuda
    assert torch.cuda.mem_get_info(0)[0] == 0
    torch.cuda.empty_cache()
