"""`python -m dpfast`: the commands `run`, `check` and `doctor`."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from .checking.doctor import examine
from .scripts import Patch
from .scripts.audit import audit, audit_here
from .scripts.program import NoProgramError, Program
from .scripts.settings import Settings
from .scripts.summary import run
from .scripts.supervisor import supervise

_COMMANDS = {
    "run": "run a script with dpfast in place of nn.DataParallel",
    "check": "run a script up to its first optimizer step, and exit with 1 if a split changes its results",
}
_WORDS = {"true": True, "false": False, "none": None}


class _Parser(argparse.ArgumentParser):
    """Gives each mistake one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str], undo: contextlib.ExitStack, supervised: bool = False) -> int:
    """Returns the exit status. The patch outlasts the script's last line, for its threads, until `undo` is closed.

    `supervised` gives `check` a process of its own, as the command does.
    """
    parser = _Parser(prog="dpfast")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument(
            "--option",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="an option of FastDataParallel; as Class.NAME=VALUE, only for modules of that class",
        )
        command.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
        command.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    commands.choices["check"].add_argument(
        "--trust-programs", action="store_true", help="let the script start programs whose writes cannot be guarded"
    )
    commands.add_parser("doctor", help="show the devices, their links and the kernels, and try a split")
    given = parser.parse_args(argv)
    if given.command == "doctor":
        return _doctor()
    fail = commands.choices[given.command].error
    words = given.program[given.program[:1] == ["--"] :]
    if not words:
        fail("Give a script, or -m and a module.")
    try:
        program = Program(words[0], words[1:], given.is_module)
        undo.enter_context(Patch(_settings(given.option, checking=given.command == "check")))
    except (TypeError, ValueError) as error:
        fail(str(error))
    if given.command == "check":
        work = functools.partial(audit, program, undo)
        return supervise(work, argv, given.trust_programs) if supervised else audit_here(program)
    try:
        return run(program, undo)
    except NoProgramError as error:
        fail(str(error))


def _doctor() -> int:
    status = 0
    for line, fault in examine():
        print(line, flush=True)
        status |= fault
    return status


def _settings(options: Sequence[str], checking: bool) -> Settings:
    by_class: dict[str, dict[str, Any]] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not equals:
            raise ValueError(f"--option {option} has no value. Write NAME=VALUE, as in --option sync_batchnorm=True.")
        cls, _, name = key.rpartition(".")
        by_class.setdefault(cls, {})[name] = _value(text)
    return Settings(by_class.pop("", {}), by_class, checking)


def _value(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _WORDS.get(text, text)


if __name__ == "__main__":
    _until_exit = contextlib.ExitStack()
    sys.exit(main(sys.argv[1:], _until_exit, supervised=True))
