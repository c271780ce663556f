"""A release of transformers whose Trainer counts labels elsewhere, and whose key-value caches are modules."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "4.48.3"
ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.virtual
def test_the_trainer_and_caches_give_one_devices_results_under_run(tmp_path):
    pins = [f"transformers=={RELEASE}", "tokenizers==0.21.*", "huggingface-hub==0.36.*"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, *pins], check=True)
    script = Path(__file__).with_name("old_transformers.py")
    command = [sys.executable, "-m", "tests.vgpu", "--strict", "-m", "dpfast", "run", script]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"transformers {RELEASE} gives one device's results" in result.stdout
