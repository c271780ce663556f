"""The followers' binary is shared, survives a broken build, and is clean under the sanitizers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dpfast.follow import binary

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.cuda, pytest.mark.timeout(900)]
BUILD = [sys.executable, str(ROOT / "dpfast/follow/build.py")]


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def target(cache):
    (cache / "dpfast").mkdir()
    return cache / "dpfast" / binary.path().name


def test_a_damaged_binary_is_named_and_removed(tmp_path):
    damaged = target(tmp_path)
    damaged.write_bytes(b"half")
    lack = python("-c", "from dpfast.follow import binary; print(binary.lack())", TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert "cannot be had" in lack
    assert not damaged.exists()


@pytest.mark.virtual
def test_two_builds_share_the_work_after_one_was_killed_and_the_sanitizers_find_nothing(tmp_path):
    built = target(tmp_path)
    built.with_suffix(".build").mkdir()
    (built.with_suffix(".build") / "lock").touch()  # as torch's own build leaves it, and would wait on for ever
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]
    names = ("libasan.so", "libubsan.so", "libstdc++.so")
    runtimes = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    checked = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}
    cudnn = Path(torch.__file__).parents[1] / "nvidia/cudnn/lib"  # the sanitizer's dlopen forgets cuDNN's own path
    checked["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(cudnn)]))
    builds = [subprocess.Popen([*BUILD, built, *flags], env=os.environ | checked) for _ in range(2)]  # they load it
    assert [build.wait() for build in builds] == [0, 0]
    assert sorted(path.suffix for path in built.parent.iterdir() if path.suffix != ".lock") == [".so"]
    output = python(
        *(
            "-m",
            "pytest",
            "-q",
            "--capture=sys",
            "tests/follow/test_followers.py",
            "-k",
            "changing or differ or error or stop or add_up or users_module",
        ),
        TORCH_EXTENSIONS_DIR=str(tmp_path),
        **checked,
    )
    assert "13 passed" in output
