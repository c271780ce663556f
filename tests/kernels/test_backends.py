import subprocess
import sys
import types
from pathlib import Path

import pytest

from dpfast import kernels
from dpfast.kernels import backends, torch_backend
from tests import machine


@pytest.fixture(autouse=True)
def _no_choice_made(monkeypatch):
    monkeypatch.delenv("DPFAST_BACKEND", raising=False)


def test_the_machine_has_the_backend_that_it_should():
    if machine.KIND == "cpu":
        assert kernels.describe() == "torch (there is no GPU)"
    elif machine.KIND == "virtual" or machine.IN_CI:
        assert kernels.backend() == "cuda", kernels.describe()
    else:
        assert "failed" not in kernels.describe()


def test_use_nests_and_restores():
    before = kernels.backend()
    with kernels.use("torch"):
        assert kernels.describe() == "torch (chosen by dpfast.kernels.use)"
        assert backends.backend_for(machine.lanes(1)[0]) is torch_backend
        with kernels.use(before):
            assert kernels.backend() == before
        assert kernels.backend() == "torch"
    assert kernels.backend() == before


def test_the_environment_picks_a_backend(monkeypatch):
    monkeypatch.setenv("DPFAST_BACKEND", "torch")
    assert kernels.describe() == "torch (chosen by DPFAST_BACKEND)"
    monkeypatch.setenv("DPFAST_BACKEND", "nccl")
    with pytest.raises(ValueError, match=r"DPFAST_BACKEND asks for the backend 'nccl'\. Choose"):
        kernels.backend()


@pytest.mark.virtual
def test_a_backend_that_is_not_there_is_an_error():
    with pytest.raises(RuntimeError, match="'triton', but Triton is not installed"), kernels.use("triton"):
        pass
    assert kernels.backend() == "cuda"


def test_the_self_check_catches_writes_that_vanish():
    broken = types.SimpleNamespace(**{**vars(torch_backend), "pack": lambda *arguments: None})
    with pytest.raises(RuntimeError, match=r"wrong results from pack$"):
        backends.self_check(broken, machine.lanes(1)[0])


@pytest.mark.virtual
def test_the_self_check_runs_once_and_only_on_the_device_in_use():
    script = """if True:
        from tests import vgpu
        vgpu.install()
        import torch
        from dpfast import kernels
        random_state = torch.cuda.get_rng_state(2)
        with vgpu.trace() as trace:
            for _ in range(3):
                kernels.fingerprint([torch.ones(4, device=2)])
            print(kernels.backend())
        print(trace.total("host_syncs"), [peak > 0 for peak in trace.peak_bytes], trace.races)
        print(torch.equal(random_state, torch.cuda.get_rng_state(2)))
    """
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.stdout == "cuda\n1 [False, False, True, False] []\nTrue\n", result.stderr
