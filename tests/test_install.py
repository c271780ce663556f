"""Install from a wheel, an sdist and a git URL, with and without nvcc, and run the tutorial outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from tests import machine
from tests.test_docs import code

ROOT = Path(__file__).parents[1]
NVCC = shutil.which("nvcc", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"]))
needs_nvcc = pytest.mark.skipif(NVCC is None and not machine.IN_CI, reason="there is no nvcc")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

QUICK_BUILD = {"TORCH_CUDA_ARCH_LIST": "8.0+PTX", "NVCC_APPEND_FLAGS": "-O0"}  # the wheel has the full one
TRAIN = """
import copy, importlib.util, pathlib, sys, torch, dpfast

assert pathlib.Path(sys.prefix).resolve() in pathlib.Path(dpfast.__file__).resolve().parents, dpfast.__file__
torch.manual_seed(0)
bare = torch.nn.Linear(4, 2).double()
wrapped, x = dpfast.FastDataParallel(copy.deepcopy(bare), ["cpu", "cpu"]), torch.randn(5, 4).double()
first_loss = bare(x).square().mean()
for model in (bare, wrapped):
    for _ in range(5):
        model.zero_grad()
        model(x).square().mean().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
torch.testing.assert_close(wrapped.module.state_dict(), bare.state_dict())
assert wrapped(x).square().mean() < first_loss
print(importlib.util.find_spec("dpfast._C") is not None and importlib.import_module("dpfast._C").MAX_SOURCES > 0)
"""

# nvcc's build brings its own CUDA runtime, which finds no driver behind virtual GPUs: a real failure to fall back from.
FALL_BACK = """
import sys, warnings
sys.path.append(sys.argv[1])
from tests import vgpu
vgpu.install()
sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, vgpu.imports.Finder)]
import torch
from dpfast import kernels
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for device in range(2):
        assert kernels.fingerprint([torch.ones(3, device=device)]).item() == kernels.fingerprint([torch.ones(3)]).item()
print(len(caught), kernels.describe())
"""

FOLLOW = """
import pathlib, sys, time
sys.path.append(sys.argv[1])
from tests import machine
import torch, dpfast
from dpfast.follow import binary

assert pathlib.Path(sys.prefix).resolve() in pathlib.Path(dpfast.__file__).resolve().parents, dpfast.__file__
torch.manual_seed(0)
model = dpfast.FastDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda(), machine.lanes(2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(8):
    if step == 4:
        assert not model.report().followed  # no step has waited for the build
        binary.lack(wait=True)
    model(torch.randn(4, 4)).square().sum().backward()
    optimizer.step()
print(model.module[0].weight.tolist())
print(model.report().followed, [finding for finding in model.report().findings if "followers" in finding])
"""


def run(*command, cwd, **variables):
    ignored = ("PYTHONPATH", "DPFAST_BUILD_CUDA", "DPFAST_BACKEND", "TORCH_CUDA_ARCH_LIST")
    environment = {**{key: value for key, value in os.environ.items() if key not in ignored}, **variables}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def install(requirement, directory, **variables):
    """Make an environment that borrows this one's packages, install into it, and return its Python."""
    prefix = directory / "env"
    venv.create(prefix, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("nt" if os.name == "nt" else "posix_prefix", vars={"base": str(prefix)})
    borrowed = {sysconfig.get_path("purelib"), str(Path(torch.__file__).parents[1])}
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(borrowed))
    python = Path(paths["scripts"], "python")
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--ignore-installed",
        "--no-cache-dir",
        "--no-compile",
        requirement,
        cwd=directory,
        **variables,
    )
    return python


def trains_with_extension(python, directory):
    """The tutorial, which asserts its own results, shares the process, since importing torch takes longer than both."""
    script = directory / "train.py"
    script.write_text(code(ROOT / "docs/tutorial.md") + TRAIN, encoding="utf-8")
    *_, accuracy, has_extension = run(python, script, cwd=directory).stdout.splitlines()
    assert accuracy.startswith("accuracy: ")
    return {"True": True, "False": False}[has_extension]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A git repository of the working tree's sources, so that builds leave nothing in the real one."""
    path = tmp_path_factory.mktemp("checkout")
    for name in ("csrc", "dpfast", "tests"):
        shutil.copytree(ROOT / name, path / name, ignore=shutil.ignore_patterns("__pycache__", "*.so", "*.pyd"))
    for name in ("MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, path)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=path)
    return path


@pytest.fixture(scope="module")
def sdist(checkout, tmp_path_factory):
    out = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--skip-dependency-check", "-o", out, cwd=checkout)
    return next(out.glob("*.tar.gz"))


def build_wheel(sdist, out, **variables):
    result = run(sys.executable, "-m", "pip", "wheel", "-v", "--no-deps", "--no-cache-dir", sdist, cwd=out, **variables)
    return next(out.glob("*.whl")), result.stdout + result.stderr


@pytest.fixture(scope="module")
def compiled_wheel(sdist, tmp_path_factory):
    return build_wheel(sdist, tmp_path_factory.mktemp("wheel"), NVCC_APPEND_FLAGS="-Xptxas=-v")


@pytest.fixture(scope="module")
def installed_wheel(compiled_wheel, tmp_path_factory):
    return install(compiled_wheel[0], tmp_path_factory.mktemp("installed"))


def test_the_sdist_holds_every_kernel_source(sdist):
    with tarfile.open(sdist) as archive:
        shipped = {Path(name).name for name in archive.getnames() if "/csrc/" in name}
    assert shipped == {path.name for path in (ROOT / "csrc").iterdir()}


@needs_nvcc
def test_nvcc_builds_every_major_architecture_without_spills(compiled_wheel, tmp_path):
    _, log = compiled_wheel
    majors = {int(sm) // 10 for sm in re.findall(r"sm_(\d+)", run(NVCC, "--list-gpu-code", cwd=tmp_path).stdout)}
    for kernel in ("copy_runs", "copy_strided", "sum_sources", "hash_pieces"):
        assert {int(sm) // 10 for sm in re.findall(rf"entry function '\w*{kernel}\w*' for 'sm_(\d+)", log)} == majors
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)) == {"0"}


@needs_nvcc
def test_wheel_with_nvcc(compiled_wheel, installed_wheel, tmp_path):
    wheel, _ = compiled_wheel
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        assert {name.split("/")[0] for name in names} == {"dpfast"}
        assert "dpfast/py.typed" in names
        assert not [name for name in names if b"vgpu" in archive.read(name)]
    assert trains_with_extension(installed_wheel, tmp_path)
    if machine.KIND == "virtual":
        outcome = run(installed_wheel, "-c", FALL_BACK, ROOT, cwd=tmp_path).stdout
        assert outcome.startswith("1 torch (not cuda: its self-check failed on cuda:0 (RuntimeError: CUDA error")


@needs_nvcc
@pytest.mark.cuda
def test_a_wheel_builds_its_followers_and_trains_alike_with_no_compiler(installed_wheel, tmp_path):
    python, cache = installed_wheel, {"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}
    weights, without = run(python, "-c", FOLLOW, ROOT, cwd=tmp_path, CXX="absent", **cache).stdout.splitlines()
    assert re.match(r"0 .*no followers.*did not build.*Install a C\+\+ compiler", without)
    assert run(python, "-c", FOLLOW, ROOT, cwd=tmp_path, **cache).stdout.splitlines() == [weights, "3 []"]


def test_wheel_with_an_nvcc_that_fails(sdist, tmp_path):
    wheel, log = build_wheel(sdist, tmp_path, NVCC_APPEND_FLAGS="--no-such-option")
    assert "Without its CUDA extension, dpfast runs on Triton or torch ops" in log
    assert not trains_with_extension(install(wheel, tmp_path), tmp_path)


@pytest.mark.parametrize("nvcc", [pytest.param(True, marks=needs_nvcc, id="nvcc"), pytest.param(False, id="no nvcc")])
@pytest.mark.parametrize("source", ["sdist", "git"])
def test_install_from_source(source, nvcc, sdist, checkout, tmp_path):
    variables = QUICK_BUILD if nvcc else {"CUDA_HOME": str(tmp_path)}
    python = install(sdist if source == "sdist" else f"git+{checkout.as_uri()}", tmp_path, **variables)
    assert trains_with_extension(python, tmp_path) == nvcc
