"""`dpfast`, or `python -m dpfast`: the commands `run`, `check` and `doctor`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import shlex
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import __version__
from .checking.doctor import examine
from .scripts.check import check, check_here
from .scripts.options import NAMES, OPTION, explain_flag, parse_options, rejoin_options
from .scripts.patch import Patch
from .scripts.program import Program, UsageError
from .scripts.run import run
from .scripts.sandbox.supervisor import supervise

_COMMANDS = {
    "run": "run a script with dpfast in place of nn.DataParallel",
    "check": "run a script's first steps, and exit with 1 if a split changes its results",
}
_DOCTOR = "show the devices, their links and the kernels, and try a split"
_until_exit = contextlib.ExitStack()


class _Parser(argparse.ArgumentParser):
    """Gives each mistake one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str], undo: contextlib.ExitStack, supervised: bool = False) -> int:
    """Returns the exit status. The patch outlasts the script's last line, for its threads, until `undo` is closed.

    `supervised` gives `check` a process of its own, as the command does.
    """
    parser = _Parser(prog="dpfast", description="Runs and checks scripts that were written for nn.DataParallel.")
    parser.add_argument("--version", action="version", version=f"dpfast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"
        command.add_argument(
            OPTION,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help=f"one of {', '.join(NAMES)}; as Class.NAME=VALUE, only for modules of that class",
        )
        command.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
        command.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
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
    commands.add_parser("doctor", help=_DOCTOR, description=_DOCTOR)
    if not argv or argv[0].endswith(".py"):
        parser.error(f"Give run, check or doctor first, as in: dpfast run {shlex.join(argv or ['train.py'])}")
    given, unknown = parser.parse_known_args(rejoin_options(argv))
    fail = commands.choices[given.command].error
    if given.command == "doctor":
        return fail("It takes no arguments.") if unknown else _doctor()
    if unknown:
        fail(explain_flag(unknown[0]))
    words = given.program[given.program[:1] == ["--"] :]
    try:
        settings = parse_options(given.option, checking=given.command == "check")
        if not words:
            fail("Give a script, or -m and a module.")
        program = Program(words[0], words[1:], given.is_module)
        undo.enter_context(Patch(settings))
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
