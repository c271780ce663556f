import contextlib
import os
import re
import sys
import textwrap
import types

import pytest

from dpfast.__main__ import main

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}  # for a new process


def graded(text):
    """The first line of each of `check`'s verdicts, up to what it was compared under."""
    return re.findall(r"^((?:ok|BATCHNORM|WRONG|CRASHES|unchecked): .*), under ", text, re.MULTILINE)


@pytest.fixture
def command(capsys):
    """`python -m dpfast`, in this process."""

    def command(*words):
        try:
            with contextlib.ExitStack() as undo:
                status = main(list(map(str, words)), undo)
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return types.SimpleNamespace(status=status, out=out, err=err)

    return command


@pytest.fixture
def script(tmp_path):
    def script(text, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return script
