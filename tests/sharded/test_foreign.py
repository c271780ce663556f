"""C++ that takes a tensor's address gets the right data or an error, never a null pointer."""

import hashlib
import shutil
from pathlib import Path

import filelock
import pytest
import torch
from torch.utils import cpp_extension

from tests.sharded.making import randn, shard

WAYS = {"data_ptr<T>": 0, "const_data_ptr<T>": 1, "data_ptr": 2, "const_data_ptr": 3}


@pytest.fixture(scope="module")
def first_element():
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")
    source = Path(__file__).with_name("foreign.cpp")
    key = hashlib.sha256(f"{source}{torch.__version__}".encode()).hexdigest()[:12]
    cache = Path.home() / ".cache" / "dpfast-tests" / f"foreign-{key}"
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / "building"):
        (cache / "lock").unlink(missing_ok=True)  # a build that was killed leaves it, and torch would wait for ever
        return cpp_extension.load("foreign", [str(source)], build_directory=str(cache)).first_element


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_an_output(first_element, way):
    x = randn(8, 3, device="cpu")
    out = shard(x)
    for tensor in (out, out[1:], out * 2):
        with pytest.raises(RuntimeError, match=r"Pass tensor\.full\(\)"):
            first_element(tensor, way)
    assert first_element(out.full(), way) == first_element(out, way) == x[0, 0].item()


def test_a_registered_operator_gets_the_joined_data(first_element):
    @torch.library.custom_op("dpfast_test::first", mutates_args=())
    def first(x: torch.Tensor) -> torch.Tensor:
        return x.new_tensor(first_element(x, 3))

    x = randn(8, 3, device="cpu", grad=False)
    assert first(shard(x)[5:]) == x[5, 0]


@pytest.mark.parametrize("way", [0, 1, 2])
def test_a_gradient(first_element, way):
    out = shard(randn(8, 3, device="cpu"))
    (grad,) = torch.autograd.grad(out.sum(), out)
    with pytest.raises(RuntimeError, match="data"):
        first_element(grad, way)
    assert first_element(grad.full(), way) == 1
