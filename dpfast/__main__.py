"""`dpfast`, or `python -m dpfast`: the commands `run`, `check` and `doctor`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import __version__
from .checking.doctor import examine
from .scripts.check import check, check_here
from .scripts.options import OPTION, parse_options, rejoin_options
from .scripts.patch import Patch
from .scripts.program import Program, UsageError
from .scripts.run import run
from .scripts.sandbox.supervisor import supervise

_COMMANDS = {
    "run": "run a script with dpfast in place of nn.DataParallel",
    "check": "run a script's first steps, and exit with 1 if a split changes its results",
}
_until_exit = contextlib.ExitStack()


class _Parser(argparse.ArgumentParser):
    """Gives each mistake one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str], undo: contextlib.ExitStack, supervised: bool = False) -> int:
    """Returns the exit status. The patch outlasts the script's last line, for its threads, until `undo` is closed.

    `supervised` gives `check` a process of its own, as the command does.
    """
    parser = _Parser(prog="dpfast")
    parser.add_argument("--version", action="version", version=f"dpfast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument(
            OPTION,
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
    commands.choices["check"].add_argument(
        "--allow",
        action="append",
        default=[],
        type=str.lower,
        choices=["batchnorm"],
        help="batchnorm: it is no difference that BatchNorm takes its statistics from each GPU's rows",
    )
    commands.add_parser("doctor", help="show the devices, their links and the kernels, and try a split")
    given = parser.parse_args(rejoin_options(argv))
    if given.command == "doctor":
        return _doctor()
    fail = commands.choices[given.command].error
    words = given.program[given.program[:1] == ["--"] :]
    if not words:
        fail("Give a script, or -m and a module.")
    try:
        program = Program(words[0], words[1:], given.is_module)
        undo.enter_context(Patch(parse_options(given.option, checking=given.command == "check")))
    except (TypeError, ValueError) as error:
        fail(str(error))
    if given.command == "check":
        work = functools.partial(check, program, given.allow, undo)
        return supervise(work, argv, given.trust_programs) if supervised else check_here(program, given.allow)
    try:
        return run(program, undo)
    except UsageError as error:
        fail(str(error))


def _doctor() -> int:
    status = 0
    for line, fault in examine():
        print(line, flush=True)
        status |= fault
    return status


def console() -> int:
    """The `dpfast` command. Python has put the command's own folder first, where `python -m` puts the current one."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.getcwd()
    return main(sys.argv[1:], _until_exit, supervised=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], _until_exit, supervised=True))
