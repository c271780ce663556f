"""On Linux, puts native code and child processes on the overlay too.

A seccomp filter, which every descendant inherits, holds up each system call that could change a file. A thread of the
supervising process asks the overlay, and then lets the call go ahead or answers it. See seccomp_unotify(2).
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import struct
from typing import NamedTuple

from .overlay import REWRITE, WRITES, Overlay, resolve


class _Syscall(NamedTuple):
    """`paths` has a letter for each argument: p a path, d the folder of the next path, f a file's descriptor."""

    action: str
    paths: str
    numbers: tuple[int | None, int | None]  # on x86-64 and on AArch64


_CALLS = {
    "open": _Syscall("open", "p", (2, None)),
    "openat": _Syscall("open", "dp", (257, 56)),
    "creat": _Syscall("creat", "p", (85, None)),
    "truncate": _Syscall("truncate", "p", (76, 45)),
    "mkdir": _Syscall("create", "p", (83, None)),
    "mkdirat": _Syscall("create", "dp", (258, 34)),
    "mknod": _Syscall("create", "p", (133, None)),
    "mknodat": _Syscall("create", "dp", (259, 33)),
    "symlink": _Syscall("create", "-p", (88, None)),
    "symlinkat": _Syscall("create", "-dp", (266, 36)),
    "rmdir": _Syscall("remove", "p", (84, None)),
    "unlink": _Syscall("remove", "p", (87, None)),
    "unlinkat": _Syscall("remove", "dp", (263, 35)),
    "link": _Syscall("link", "pp", (86, None)),
    "linkat": _Syscall("link", "dpdp", (265, 37)),
    "rename": _Syscall("rename", "pp", (82, None)),
    "renameat": _Syscall("rename", "dpdp", (264, 38)),
    "renameat2": _Syscall("rename", "dpdp", (316, 276)),
    "chmod": _Syscall("change", "p", (90, None)),
    "fchmod": _Syscall("change", "f", (91, 52)),
    "fchmodat": _Syscall("change", "dp", (268, 53)),
    "fchmodat2": _Syscall("change", "dp", (452, 452)),
    "chown": _Syscall("change", "p", (92, None)),
    "fchown": _Syscall("change", "f", (93, 55)),
    "lchown": _Syscall("change", "p", (94, None)),
    "fchownat": _Syscall("change", "dp", (260, 54)),
    "utime": _Syscall("change", "p", (132, None)),
    "utimes": _Syscall("change", "p", (235, None)),
    "futimesat": _Syscall("change", "dp", (261, None)),
    "utimensat": _Syscall("change", "dp", (280, 88)),
    "setxattr": _Syscall("change", "p", (188, 5)),
    "lsetxattr": _Syscall("change", "p", (189, 6)),
    "fsetxattr": _Syscall("change", "f", (190, 7)),
    "setxattrat": _Syscall("change", "dp", (463, 463)),
    "removexattr": _Syscall("change", "p", (197, 14)),
    "lremovexattr": _Syscall("change", "p", (198, 15)),
    "fremovexattr": _Syscall("change", "f", (199, 16)),
    "removexattrat": _Syscall("change", "dp", (466, 466)),
}
_ABSENT = (425, 437)  # io_uring_setup and openat2, which programs do without on older kernels
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}  # column, AUDIT_ARCH, seccomp's number

# From linux/filter.h, linux/seccomp.h, linux/prctl.h and fcntl.h.
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER, _CONTINUE, _CURRENT_FOLDER = 38, 1, 8, 1, -100
_REQUEST = struct.Struct("QIIiIQ6Q")
_OWN_DESCRIPTORS = re.compile(r"^/(?:proc/(?:thread-)?self/fd|dev/fd)/")
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


def can_serve(process: int) -> bool:
    """Whether this kernel can hand a descriptor to that child, and lets us read the paths in its memory."""
    system = os.uname()
    if system.machine not in _MACHINES or tuple(map(int, re.findall(r"\d+", system.release)[:2])) < (5, 9):
        return False
    try:
        os.close(os.open(f"/proc/{process}/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def install_filter() -> int | None:
    """Filters this process from now on. Returns the descriptor for `serve`, or None if the kernel refuses."""
    column, architecture, seccomp = _MACHINES[os.uname().machine]
    lines = [
        (_LOAD, 0, 0, 4),
        (_IF_EQUAL, 1, 0, architecture),
        (_RETURN, 0, 0, _ERRNO | errno.ENOSYS),
        (_LOAD, 0, 0, 0),
    ]
    for absent in _ABSENT:
        lines += [(_IF_EQUAL, 0, 1, absent), (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)]
    for call in _CALLS.values():
        body = [(_RETURN, 0, 0, _NOTIFY)]
        if call.action == "open":  # its flags follow the path
            body = [(_LOAD, 0, 0, 16 + 8 * len(call.paths)), (_IF_ANY, 0, 1, WRITES), *body, (_RETURN, 0, 0, _ALLOW)]
        if (number := call.numbers[column]) is not None:
            lines += [(_IF_EQUAL, 0, len(body), number), *body]
    lines.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    libc = ctypes.CDLL(None)
    libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    program = struct.pack("HP", len(lines), ctypes.addressof(code))
    listener = libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, _NEW_LISTENER)), program)
    return None if listener < 0 else listener


def serve(listener: int, overlay: Overlay) -> None:
    """Answers the calls until no process is left to make one."""
    import fcntl
    import select

    column = _MACHINES[os.uname().machine][0]
    calls = {call.numbers[column]: call for call in _CALLS.values()}
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] & select.POLLIN:
        with contextlib.suppress(OSError):  # the caller has died, or a signal has interrupted it
            ticket, process, _, number, _, _, *arguments = _REQUEST.unpack(
                fcntl.ioctl(listener, _RECEIVE, bytes(_REQUEST.size))
            )
            value, error, flags = 0, 0, 0
            try:
                answer = _answer(overlay, calls[number], process, arguments)
                if isinstance(answer, bool):
                    flags = _CONTINUE * answer
                else:
                    try:
                        added = bytearray(struct.pack("QIIII", ticket, 0, answer[0], 0, answer[1] & os.O_CLOEXEC))
                        value = fcntl.ioctl(listener, _ADD_DESCRIPTOR, added)
                    finally:
                        os.close(answer[0])
            except Exception as failure:  # noqa: BLE001 - the caller waits for an answer, and this one is safe
                error = -(getattr(failure, "errno", None) or errno.EACCES)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", ticket, value, error, flags))


def _answer(overlay: Overlay, call: _Syscall, process: int, arguments: list[int]) -> bool | tuple[int, int]:
    """Whether the call goes ahead, or else the descriptor that it returns, with the flags that were asked for."""
    paths, rest = _paths(call.paths, process, arguments), arguments[len(call.paths) :]
    file, names = resolve(paths[0]), [resolve(path, follow=False) for path in paths]
    if call.action == "change":
        return overlay.read(file) == file and not any(map(overlay.protects, (file, *names)))
    if call.action == "link":
        return overlay.link(file, names[1])
    if call.action in ("create", "remove", "rename"):
        return getattr(overlay, call.action)(*names)
    flags = {"creat": REWRITE, "truncate": os.O_WRONLY}.get(call.action, ctypes.c_int(rest[0]).value)
    if (chosen := overlay.open(file, flags)) == file:
        return True
    if call.action == "truncate":
        os.truncate(chosen, rest[0])
        return False
    return os.open(chosen, flags, 0o600), flags


def _paths(letters: str, process: int, arguments: list[int]) -> list[str]:
    """As this process must spell them to reach the caller's files."""
    paths, folder = [], "cwd"
    for letter, argument in zip(letters, arguments, strict=False):
        if letter in "df":
            descriptor = ctypes.c_int(argument).value
            folder = "cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}"
        if letter in "pf":
            text = _text(process, argument) if letter == "p" and argument else ""
            text = _OWN_DESCRIPTORS.sub(f"/proc/{process}/fd/", _STREAMS.get(text, text))
            paths.append(
                os.path.join(f"/proc/{process}/{folder}", text) if text else resolve(f"/proc/{process}/{folder}")
            )
    return paths


def _text(process: int, address: int) -> str:
    with open(f"/proc/{process}/mem", "rb", buffering=0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])
