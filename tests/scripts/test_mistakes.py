"""What a new user types by mistake, and is then told."""

import pytest

from tests import machine


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "as in: dpfast run train.py\n"),
        ("main.py --rate 2", "as in: dpfast run main.py --rate 2\n"),
        ("doctor train.py", "takes no arguments"),
        ("run python3 -u train.py", "takes the place of that command"),
        ("check /usr/none/python train.py", "takes the place of that command"),
        ("run CUDA_VISIBLE_DEVICES=0,1 train.py", "Set variables before the word dpfast"),
        ("run train.sh", "'train.sh' is no Python script. Edit it"),
        ("check train.ipynb", "call dpfast.patch()"),
        ("run -m package_with_no_main", "package with no __main__.py"),
        ("run --micro-batch=2 train.py", "Write --option micro_batch=2."),
        ("run --dim 1 train.py", "Write --option dim=VALUE."),
        ("run --rate 2 train.py", "no flag --rate. The script's own arguments go after its name"),
        ("run --option micro_batch 2 train.py", "--option micro_batch has no value"),
    ],
)
def test_one_line_says_what_to_type(command, script, tmp_path, monkeypatch, line, message):
    (tmp_path / "package_with_no_main").mkdir()
    for name in ("train.py", "train.sh", "train.ipynb"):
        script("print('ran')", name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    result = command(*line.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_a_script_may_have_the_name_of_a_mistake(command, script):
    assert command("run", script("print('ran')", "python3")).out == "ran\n"


@pytest.mark.parametrize("words", [["--option", "Net.dim=1"], ["--option=Net.dim=1"]])
def test_an_option_after_the_script_is_not_dropped_in_silence(command, script, words):
    result = command("run", script("import sys; print(sys.argv[1:])"), *words)
    assert result.out == f"{words}\n"
    assert "--option Net.dim=1 goes to the script" in result.err


def test_help_shows_the_script_and_the_options(command):
    text = command("run", "--help").out
    assert "(SCRIPT | -m MODULE) [ARGS]" in text
    assert "micro_batch" in text


def test_a_first_call_that_raises_is_not_taken_for_a_bypass(command, script):
    home = machine.lanes(1)[0]
    path = script(f"""
        import contextlib, torch
        model = torch.nn.DataParallel(torch.nn.Linear(2, 2).to("{home}"), ["{home}"] * 2)
        with contextlib.suppress(RuntimeError):
            model(torch.ones(4, 3))
    """)
    assert command("run", path).err == "dpfast: Linear: No call has returned.\n"
