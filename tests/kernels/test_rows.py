import importlib.util

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpfast import kernels
from dpfast.kernels import backends, shared
from tests.kernels.strategies import dtypes, examples, layouts


def bits(tensor):
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(shared.INTEGERS[tensor.itemsize]).cpu()


@examples
@given(st.data(), st.integers(0, 6), st.sampled_from([(), (0,), (1,), (3,), (2, 4), (1025,)]), dtypes)
def test_take_and_place(device, data, rows, row_shape, dtype):
    spec = data.draw(layouts((rows, *row_shape), dtype, gaps=True, expanded=True))
    index = torch.randperm(rows)[: data.draw(st.integers(0, rows))]
    source = spec.view(spec.storage().to(device))
    taken = kernels.take_rows(source, index.to(device))
    assert taken.dtype == dtype
    assert torch.equal(bits(taken), bits(source)[index])

    index = torch.randperm(rows + 2)[:rows]
    expected = bits(torch.full((rows + 2, *row_shape), 1, dtype=dtype))
    expected[index] = bits(source)
    assert torch.equal(bits(kernels.place_rows(source, index.to(device), rows + 2, fill=1)), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_both_are_twice_differentiable(device, dtype):
    index = torch.tensor([2, 9, 0, 9], device=device)[::2]

    def function(x):
        return kernels.place_rows(kernels.take_rows(x.conj(), index) ** 2, index + 1, 4, fill=7)

    x = torch.randn(3, 2, dtype=dtype, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(function, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_results_may_be_changed_in_place(device):
    x, index = torch.ones(3, 2, device=device, requires_grad=True), torch.tensor([2, 0], device=device)
    kernels.place_rows(kernels.take_rows(x, index).mul_(2), index, 3).mul_(3).sum().backward()
    assert x.grad.tolist() == [[6, 6], [0, 0], [6, 6]]


def test_bad_indices_are_refused(device):
    x, index = torch.zeros(3, device=device), torch.arange(2, device=device)
    with pytest.raises(ValueError, match="vector of int64"):
        kernels.take_rows(x, index.int())
    with pytest.raises(ValueError, match="no rows"):
        kernels.take_rows(x[0], index)
    with pytest.raises(ValueError, match="3 rows but index has 2"):
        kernels.place_rows(x, index, 5)


def test_triton_serves_rows_wherever_it_runs(device):
    # The row kernels fall back without a word, so a fault in them would otherwise pass every test.
    runs = kernels.backend() != "torch" and importlib.util.find_spec("triton") is not None
    assert backends.backend_for(device, rows=True).__name__ == f"dpfast.kernels.{'triton' if runs else 'torch'}_backend"
