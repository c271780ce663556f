"""The command for real GPUs, rehearsed on a virtual one, and how it bears with what a machine lacks."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from benchmarks import gpu
from benchmarks.harness.machine import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.without_rules]  # the benchmarks measure memory and count ops
# Python loads this at start-up, in every process. It stops a look-up or a connection before anything is sent.
NO_NETWORK = """
import pathlib, sys

def refuse(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        pathlib.Path(__file__).with_name("attempts").write_text(repr(arguments))
        raise OSError("there is no network")

sys.addaudithook(refuse)
"""


@pytest.mark.virtual
@pytest.mark.timeout(900)
def test_the_notebook_rehearses_every_part_as_one_gpu_with_no_network(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torchvision")
    (tmp_path / "sitecustomize.py").write_text(NO_NETWORK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    notebook = json.loads((ROOT / "benchmarks" / "two_gpus.ipynb").read_text())
    settings, *cells = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    names = {}
    exec(settings, names)
    names |= {"CHECKOUT": ROOT, "OPTIONS": ["--dry-run", "--minutes", "60"]}
    for cell in cells:
        exec(cell, names)

    output = capsys.readouterr().out
    assert "Every part passed or was skipped." in output, output
    assert not (tmp_path / "attempts").exists()
    with zipfile.ZipFile(tmp_path / "results.zip") as archive:
        summary, calibration = (json.loads(archive.read(name)) for name in ("gpu.json", "calibrate.json"))
        outcomes = [json.loads(line)["outcome"] for line in archive.read("tests.jsonl").splitlines()]
    assert summary["hardware"] == "1 virtual GPU (a dry run, with no GPU speed)"
    expected = dict.fromkeys(gpu.SHARES, "passed") | {"memory": "skipped"}
    if "there is no nvcc" in summary["parts"]["build"]["note"]:
        expected["build"] = "skipped"
    assert {part: ending["status"] for part, ending in summary["parts"].items()} == expected
    assert [row["contestant"] for row in calibration["steps"]] == ["one", "graphs"]
    assert all(row["measured"] > 0 and row["predicted"] > 0 for row in calibration["steps"])
    assert "passed" in outcomes


def test_gpu_refuses_a_machine_without_one(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--out", str(tmp_path / "out")]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "no real GPU" in result.stderr
    assert "--dry-run" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("code", "seconds", "status"),
    [("", 60, "passed"), ("exit(3)", 60, "failed"), ("exit(77)", 60, "skipped"), ("time.sleep(600)", 3, "hung")],
)
def test_each_way_to_end_is_told_apart_and_keeps_the_output(tmp_path, code, seconds, status):
    ending = gpu.run_within(
        ["-S", "-c", f"import time; from sys import exit; print('so far'); {code}"], seconds, "cpu", tmp_path / "log"
    )
    assert ending.status == status
    assert (tmp_path / "log").read_text() == "so far\n"
    assert (ending.note == "so far") == (status == "skipped")


def test_a_real_run_names_files_that_exist(tmp_path):
    words = [word for part in gpu.SHARES for word in gpu.arguments_of(part, 99, 4, True, tmp_path)]
    patterns = {word.removeprefix("--ignore-glob=") for word in words if word.endswith(".py")}
    assert len(patterns) > len(gpu.NO_GPU_TESTS)
    assert [pattern for pattern in patterns if not any(ROOT.glob(pattern))] == []


SUITE = """
import time

class LocalEntryNotFoundError(Exception): ...

def test_passes(): ...
def test_fails(): assert False
def test_lost_a_module_of_ours(): import tests.gone
def test_lacks_a_library(): import no_such_library
def test_has_an_old_library(): import transformers
def test_downloads(): raise OSError("no connection") from LocalEntryNotFoundError()
def test_uses_up_the_time(request): request.config.option.deadline = time.time() - 1
def test_comes_too_late(): ...
"""


def test_the_suite_skips_only_what_the_machine_lacks_and_says_why(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_module.py").write_text("import no_such_library.part")
    (tmp_path / "transformers.py").touch()
    (metadata := tmp_path / "transformers-4.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: transformers\nVersion: 4.0\n")
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.harness.bare_machine", "--outcomes=tests.jsonl"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    assert subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).returncode == 1
    lines = map(json.loads, (tmp_path / "tests.jsonl").read_text().splitlines())
    told = {x["test"].split("::")[-1]: x["reason"] if x["outcome"] == "skipped" else x["outcome"] for x in lines}
    assert told.pop("test_has_an_old_library").startswith("transformers 4.0 is older than ")
    assert told == {
        "test_module.py": "no_such_library is not installed",
        "test_passes": "passed",
        "test_fails": "failed",
        "test_lost_a_module_of_ours": "failed",
        "test_lacks_a_library": "no_such_library is not installed",
        "test_downloads": "it needs a download",
        "test_uses_up_the_time": "passed",
        "test_comes_too_late": "out of time",
    }
    assert gpu.left_out("tests", tmp_path).startswith("2 skipped: no_such_library is not installed; 1 skipped: ")
