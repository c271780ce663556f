import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import machine
from tests.scripts.conftest import ENVIRONMENT, graded

PROGRAMS = Path(__file__).with_name("programs")
FAULTS = PROGRAMS / "faults.py"
HOME = machine.lanes(1)[0]
START = f"import sys, torch\nmodel = torch.nn.DataParallel(torch.nn.Linear(2, 2).to('{HOME}'))\nx = torch.rand(8, 2)\n"


def flags(result):
    return shlex.split(result.err.partition("use: dpfast run")[2])


def verdicts(text):
    return [line.partition(".")[0] for line in graded(text)]


def test_each_fault_is_named_and_run_mends_it(command):
    names = ("OneRow", "TimeMajor", "Sound", "Codebook")
    result = command("check", FAULTS, *names)
    assert (result.status, result.out, flags(result)) == (1, "trained\n", [])
    assert verdicts(result.err) == ["WRONG: OneRow", "WRONG: TimeMajor", "ok: Sound", "WRONG: Codebook"]
    for cause in ("the one row of scale", "quantizer.codes differs", "at faults.py:"):
        assert cause in result.err
    assert result.err.count("dpfast run mends this.") == 3
    mended = command("check", "--option", "legacy=False", FAULTS, *names)
    assert (mended.status, mended.err.count("under dpfast run")) == (0, 4), mended.err


def test_sound_gan_is_stopped_after_a_few_steps_and_saves_nothing(command, tmp_path):
    result = command("check", PROGRAMS / "gan.py", tmp_path / "gan.pt", "--steps=1000")
    assert (result.status, result.out.count("\n"), verdicts(result.err)) == (0, 2, ["ok: Generator", "ok: Critic"])
    assert "optimizer step 3" in result.err
    assert not list(tmp_path.iterdir())


def test_batchnorm_changes_results_until_it_is_synced(command, tmp_path):
    program = PROGRAMS / "imagenet.py", tmp_path / "net.pt"
    result = command("check", *program)
    assert (result.status, flags(result)) == (1, ["--option", "sync_batchnorm=True"])
    assert (verdicts(result.err), "optimizer step 3" in result.err) == (["BATCHNORM: Net", "ok: Net"], True)
    assert command("check", *flags(result), *program).status == 0


def test_checkpoint_is_not_overwritten(command, script):
    path = script(
        START + "torch.save(1, sys.argv[1])\nfor _ in range(9): model(x)\ntorch.save(2, sys.argv[1]); print()"
    )
    precious = script("weights", "best.pt")
    result = command("check", path, precious)
    assert (result.status, result.out, precious.read_text()) == (0, "", "weights")
    assert f"did not write {precious}" in result.err
    assert "stopped at that save" in result.err


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("model(x); model.eval(); model(x); model(x)", 0, "in eval mode"),
        ("o = torch.optim.LBFGS(model.parameters())\nwhile True: o.step(lambda: model(x).sum())", 0, "step 3"),
        ("torch.optim.SGD(model.parameters()).step()\nwhile True: model(x)", 0, "32 calls"),
        ("[torch.nn.parallel.data_parallel(model.module, x) for _ in range(3)]", 0, "ran to its end"),
        ("", 2, "Nothing was checked"),
        ("model(x); 1 / 0", 2, "ZeroDivisionError"),
        ("model(x); sys.exit(1)", 2, "gave up"),
        ("model(x.T)", 2, "Could not be checked"),
    ],
)
def test_endings(command, script, code, status, words):
    result = command("check", script(START + code))
    assert result.status == status
    assert words in result.err
    assert len(verdicts(result.err)) == bool(code) + ("eval" in code)


@pytest.mark.long
def test_with_no_gpu_a_script_that_wraps_only_on_several_is_checked():
    words = [sys.executable, "-m", "dpfast", "check", FAULTS, "Sound", "OneRow", "TimeMajor", "Codebook"]
    environment = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(words, capture_output=True, text=True, env=environment, check=False)
    assert (result.returncode, result.stdout) == (1, "trained\n"), result.stderr
    assert verdicts(result.stderr) == ["ok: Sound", "WRONG: OneRow", "WRONG: TimeMajor", "WRONG: Codebook"]
