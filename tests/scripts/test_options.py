"""The command line, as people type it."""

import math
import shlex
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dpfast
from dpfast import __main__
from dpfast.scripts.options import format_options, parse_options, rejoin_options
from tests import machine


def read(line):
    _, *words, script, own = rejoin_options(["run", *shlex.split(line), "train.py", "="])
    assert (script, own) == ("train.py", "=")
    return parse_options(words[1::2], checking=False).options


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("graphs=TRUE --option peer-access=false", {"graphs": True, "peer_access": False}),
        ("pad_value=-inf", {"pad_value": -math.inf}),
        ("'pad_value=float(\"-inf\")'", {"pad_value": -math.inf}),
        ("pad_value = -1e3 --option micro_batch= NONE", {"pad_value": -1000.0, "micro_batch": None}),
        ("' balance = \"even\" '", {"balance": "even"}),
        ("balance =3, 1", {"balance": (3, 1)}),
        ("device_ids=1", {"device_ids": [1]}),
        ("device_ids=[cuda:0, cuda:1]", {"device_ids": ["cuda:0", "cuda:1"]}),
        ('in_dims={"lengths": "host", "mask":None}', {"in_dims": {"lengths": "host", "mask": None}}),
        ('whole_batch=["layers.0.norm", Codebook]', {"whole_batch": ["layers.0.norm", "Codebook"]}),
        ("dim=1, scalars=sum", {"dim": 1, "scalars": "sum"}),
    ],
)
def test_option_is_read_as_meant(text, options):
    assert read(f"--option {text}") == options


AXES = st.recursive(
    st.none() | st.integers(-3, 3) | st.just("items"),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.sampled_from(["a", "none", "0", 0]), inner),
    max_leaves=5,
)


@settings(max_examples=40)
@given(AXES, st.floats(allow_nan=False))
def test_what_check_prints_can_be_pasted(axes, pad):
    options = {"out_dims": axes, "pad_value": pad}
    assert read(format_options(options)) == options


MIXING = f"""
    import torch
    class Centre(torch.nn.Module):
        def forward(self, x): return x - x.mean(0)
    model = torch.nn.DataParallel(torch.nn.Sequential(Centre()), {[str(lane) for lane in machine.lanes(2)]})
    print(model(torch.arange(4.0)).tolist())
"""


def test_class_is_given_by_its_name(command, script):
    assert command("run", "--option", "whole_batch=Centre", script(MIXING)).out == "[-1.5, -0.5, 0.5, 1.5]\n"


@pytest.mark.parametrize("verb", ["run", "check"])
@pytest.mark.parametrize("option", ["whole_batch=Center", "balance=1,2,3", "in_dims={y: 0}"])
def test_option_that_does_not_suit_the_wrapper_gets_one_line(command, script, verb, option):
    result = command(verb, "--option", option, script(MIXING))
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert f"For Sequential, the option {option.partition('=')[0]}" in result.err


def test_version(command):
    result = command("--version")
    assert (result.status, result.out) == (0, f"dpfast {dpfast.__version__}\n")


def test_command_finds_a_module_in_the_current_folder(script, tmp_path, monkeypatch, capsys):
    script("print('found')", "here.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["bin", *sys.path])
    monkeypatch.setattr(sys, "argv", ["dpfast", "run", "-m", "here"])
    with __main__._until_exit:
        assert (__main__.console(), capsys.readouterr().out) == (0, "found\n")
