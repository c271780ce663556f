"""The kernel tests again, on other builds, each in a process of its own. tests/test_install.py has nvcc's build."""

import importlib.machinery
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import machine

ROOT = Path(__file__).parents[2]
needs_triton = pytest.mark.skipif(
    not machine.IN_CI and importlib.machinery.PathFinder.find_spec("triton") is None, reason="Triton is not installed"
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def run_tests(*names, **environment):
    files = [f"tests/{name}.py" for name in names]
    # A sanitizer ends the process, so its report must not be held back by pytest's capture.
    return python("-m", "pytest", "-v", "--capture=sys", "-p", "no:cacheprovider", *files, **environment)


@pytest.mark.virtual
@needs_triton
def test_triton_in_its_interpreter():
    output = run_tests(
        "kernels/test_ops", "kernels/test_rows", "kernels/test_training", TRITON_INTERPRET="1", DPFAST_BACKEND="triton"
    )
    assert "test_training_equals_one_device[triton] PASSED" in output


@needs_triton
def test_triton_compiles_for_sm_80_and_sm_90(tmp_path):
    accesses = json.loads(
        python("-m", "tests.kernels.compile_triton", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    )
    assert len(accesses) == 18
    for name in ("copy runs", "sum floats", "sum doubles"):
        for capability in (80, 90):
            found = set(accesses[f"{name} sm_{capability}"])
            assert found & {"ld.global.v2.b64", "ld.global.v4.b32"}, f"{name} does not load 16 bytes at once"
            assert found & {"st.global.v2.b64", "st.global.v4.b32"}, f"{name} does not store 16 bytes at once"


@pytest.mark.virtual
def test_cuda_kernels_under_the_address_and_undefined_behaviour_sanitizers():
    # Python does not link libstdc++, and AddressSanitizer must find it at start-up to follow exceptions.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    output = run_tests(
        "kernels/test_ops",
        "links/test_schedules",
        "links/test_verify",
        DPFAST_BACKEND="cuda",
        VGPU_SANITIZE="1",
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # so that each tensor is an allocation of its own
        PYTEST_ADDOPTS="-k 'not captured and not never_blocks and not every_wait'",  # they need the caching allocator
    )
    assert "test_copy[cuda] PASSED" in output
    assert "test_only_the_ranges_are_compared_and_repaired[cuda] PASSED" in output
    assert "test_a_broadcast_reaches_every_device[cuda] PASSED" in output


@pytest.mark.virtual
def test_the_benchmark_checks_its_results_and_claims_no_gpu_speed(tmp_path):
    output = python(
        "benchmarks/kernel_speed.py", "--json", str(tmp_path / "kernels.json"), DPFAST_TEST_MACHINE="virtual"
    )
    figures = json.loads((tmp_path / "kernels.json").read_text())
    assert (figures["real"], len(figures["cases"])) == (False, 9)
    assert "no GPU speed" in output
    assert "GB/s" not in output
