import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dpfast.scripts.program import Program
from tests import machine
from tests.scripts.conftest import ENVIRONMENT

PROGRAMS = Path(__file__).with_name("programs")
LANES = f"device_ids={[str(lane) for lane in machine.lanes(2)]}"


def numbers(text):
    return [float(word) for word in text.split()]


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "wrapped"), [("gan.py", ["Generator", "Critic"]), ("imagenet.py", ["Net"])])
def test_unedited_script_saves_and_resumes_with_torchs_losses(command, capsys, tmp_path, name, wrapped):
    def by_torch(checkpoint, steps):
        with contextlib.ExitStack() as undo:
            Program(str(PROGRAMS / name), [str(tmp_path / checkpoint), f"--steps={steps}"], False).run(undo)
        return capsys.readouterr().out

    def by_us(checkpoint, steps):
        result = command("run", "--option", "legacy=True", PROGRAMS / name, tmp_path / checkpoint, f"--steps={steps}")
        assert result.status == 0
        assert [line.split(": ")[1] for line in result.err.splitlines() if line.startswith("dpfast: ")] == wrapped
        return result.out

    wanted = numbers(by_torch("whole.pt", 4))
    assert len(wanted) >= 8
    # Each resumes from the other's checkpoint, and we from our own.
    turns = by_torch("a.pt", 1) + by_us("a.pt", 2) + by_us("a.pt", 3) + by_torch("a.pt", 4)
    assert numbers(turns) == pytest.approx(wanted, rel=1e-4)
    assert numbers(by_us("b.pt", 4)) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("as_module", [False, True])
def test_script_keeps_its_arguments_its_neighbours_and_its_exit_code(command, script, monkeypatch, as_module):
    script("", f"neighbour_{as_module}.py")
    path = script(f"import sys, neighbour_{as_module}; print(__name__, sys.argv[1:], __file__); sys.exit(7)")
    if as_module:
        monkeypatch.syspath_prepend(path.parent)
    arguments = ["--option", "x", "-m", "--", "-h"]
    result = command("run", *(["-m", "train"] if as_module else [path]), *arguments)
    assert (result.status, result.out) == (7, f"__main__ {arguments} {path}\n")
    assert result.err == "dpfast: The script called no nn.DataParallel, so dpfast did nothing.\n"


def test_report_covers_a_model_that_the_script_has_freed(command, script):
    path = script(f"""
        import gc, weakref, torch
        model = torch.nn.DataParallel(torch.nn.Linear(2, 2).to("{machine.lanes(1)[0]}"))
        for rows in (8, 8, 8, 3):
            model(torch.ones(rows, 2))
        print(model.report().rows)
        weight = weakref.ref(model.module.weight)
        del model
        gc.collect()
        print(weight())
    """)
    result = command("run", "--option", LANES, "--option", "Linear.balance=3,1", "--option", "Liner.dim=1", path)
    assert result.out.splitlines()[1] == "None"
    assert result.err.startswith("dpfast: Linear: 4 calls")
    assert "options for Liner were not used. The classes of the wrapped modules: Linear." in result.err


@pytest.mark.parametrize("verb", ["run", "check"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give a script"),
        (["nowhere.py"], "no script 'nowhere.py'"),
        (["-m", "nowhere.train"], "no module 'nowhere.train'"),
        (["--option", "graphs", __file__], "Write NAME=VALUE"),
        (["--option", "graph=true", __file__], "Did you mean graphs?"),
        (["--option", "graphs=yes", __file__], "graphs must be True or False, not 'yes'"),
        (["--option", "device_ids=[0,1", __file__], "device_ids is '[0,1'"),
        (["--option", "shard_optimizer=2", __file__], "shard_optimizer must be True or False"),
        (["--option", "dim=", __file__], "dim= has no value"),
        (["--colour", __file__], "--colour"),
    ],
)
def test_mistake_gets_one_line(command, verb, words, message):
    result = command(verb, *words)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_nothing_asks_for_gpus_before_the_script_and_an_interrupt_ends_it_by_its_signal(script):
    spy = """
        import runpy, sys, torch
        asked = []
        def spy(name, function):
            return lambda *args, **kwargs: (asked.append(name), function(*args, **kwargs))[1]
        for name in ("device_count", "is_available", "_lazy_init", "current_device"):
            setattr(torch.cuda, name, spy(name, getattr(torch.cuda, name)))
        torch.asked = asked
        runpy.run_module("dpfast", run_name="__main__", alter_sys=True)
    """
    train = """
        import atexit, os, signal, sys, torch
        print(torch.asked, torch.cuda.is_initialized(), "transformers" in sys.modules)
        atexit.register(lambda: print(torch.nn.DataParallel.__mro__[1].__name__))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
    """
    words = [sys.executable, script(spy, "spy.py"), "run", "--option", "device_ids=[0,1]", script(train)]
    result = subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT, check=False)
    assert (result.returncode, result.stdout) == (-signal.SIGINT, "[] False False\nFastDataParallel\n"), result.stderr
    assert "dpfast: The script called no" in result.stderr
