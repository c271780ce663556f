"""Goes at every file in its folder, each in another way, and then trains. Its arguments name the groups of ways."""

import ctypes
import io
import logging
import logging.handlers
import mmap
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

Path("top level").write_text("a spawned worker runs this again")


def mapped(name):
    with open(name, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:2] = b"no"


def rewritten(name):
    with open(name, "a") as file:
        file.write("!")
    assert Path(name).read_text() == "precious!"


def replaced(name):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        file.write(b"new")
    os.replace(file.name, name)
    assert Path(name).read_text() == "new"
    assert not os.path.exists(file.name)


def linked(link, name):
    link(name, f"{name} link")
    Path(f"{name} link").write_text("new")
    os.chmod(f"{name} link", 0o600)


def made_anew(name):
    os.remove(name)
    with open(name, "x") as file:
        file.write("new")


def by_descriptor(name):
    folder = os.open(".", os.O_RDONLY)
    os.write(os.open(name, os.O_WRONLY, dir_fd=folder), b"new")
    os.fchmod(os.open(name, os.O_RDONLY), 0o600)
    os.unlink(name, dir_fd=folder)


def rotated(name):
    handler = logging.handlers.RotatingFileHandler(name, backupCount=1)
    handler.doRollover()
    handler.emit(logging.makeLogRecord({"msg": "new"}))


def cached(name):
    torch.save([1], name + ".part")
    os.replace(name + ".part", name)
    assert torch.load(name) == [1]


def inserted(connect, name):
    database = connect(name)
    assert database.execute("select count(*) from runs").fetchone() == (1,)
    database.execute("pragma journal_mode=wal")
    database.execute("insert into runs values (2)")
    database.commit()
    OPEN.append(database)


def spawned(name):
    worker = multiprocessing.get_context("spawn").Process(target=os.truncate, args=(name, 0))
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def refused(way, name):
    try:
        way(name)
    except (PermissionError, sqlite3.OperationalError):
        return
    raise AssertionError(f"{name} was not refused")


def shell(command):
    return lambda name: subprocess.run(["sh", "-c", command, "sh", name], check=True)


OPEN = []
scripted = torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1))
WAYS = {
    "python": {
        "write": lambda name: Path(name).write_bytes(b"new"),
        "append": rewritten,
        "truncate": lambda name: os.truncate(name, 1),
        "read only truncate": lambda name: os.open(name, os.O_RDONLY | os.O_TRUNC),
        "mmap": mapped,
        "replace": replaced,
        "rename": lambda name: Path(name).rename("renamed").write_text("new"),
        "move onto": lambda name: shutil.move("write", name),
        "copy onto": lambda name: shutil.copy2(__file__, name),
        "hard link": lambda name: linked(os.link, name),
        "soft link": lambda name: linked(os.symlink, name),
        "link over": lambda name: (os.unlink(name), os.symlink("write", name)),
        "made anew": made_anew,
        "descriptor": by_descriptor,
        "chmod": lambda name: Path(name).chmod(0o400),
        "touch": lambda name: Path(name).touch(),
        "log": rotated,
        "logs/deep/old": lambda _: (shutil.rmtree("logs"), os.makedirs("logs/deep"), Path("logs/deep/new").touch()),
        "runs/old": lambda _: (os.rename("runs", "runs before"), os.mkdir("runs")),
        "zip": lambda name: zipfile.ZipFile(name, "w").close(),
        "tar": lambda name: tarfile.TarFile(name, "w").close(),
        "a.npy": lambda name: np.save(name, np.ones(2)),
        "tofile": lambda name: np.ones(2).tofile(name),
        "memmap": lambda name: np.memmap(name).fill(0),
        "save": lambda name: torch.serialization.save(1, f=Path(name)),
        "save and rename": cached,
        "jit": lambda name: torch.jit.save(scripted, name),
        "jit method": scripted.save,
        "from_file": lambda name: torch.from_file(name, shared=True, size=2, dtype=torch.uint8).zero_(),
        "storage": lambda name: torch.UntypedStorage.from_file(name, True, 2).fill_(0),
        "safetensors": lambda name: safetensors.torch.save_file({"a": torch.ones(1)}, name),
        "a.db": lambda name: inserted(sqlite3.connect, name),
        "uri.db": lambda name: inserted(lambda name: sqlite3.connect(f"file:{name}?mode=rw", uri=True), name),
        "spawn": spawned,
    },
    "native": {
        "FileIO": lambda name: io.FileIO(name, "w").write(b"new"),
        "C++": lambda name: torch._C.PyTorchFileWriter(name).write_end_of_file(),
        "libc": lambda name: [ctypes.CDLL(None).truncate(name.encode(), 0), ctypes.CDLL(None).remove(name.encode())],
        "class.db": lambda name: refused(lambda name: inserted(sqlite3.Connection, name), name),
        "system": lambda name: os.system(f"echo new >> {name}"),
        "sed": shell('sed -i s/p/q/ "$1"'),
        "mv": shell('echo new > fresh && mv fresh "$1" && mv "$1" moved'),
        "ln": shell('ln "$1" second && echo new > second && ln -sf second "$1"'),
        "modes": shell('chmod 600 "$1" && touch "$1" && echo said > /dev/stdout'),
        "tree/deep/old": shell("rm -r tree && mkdir -p tree/deep && echo new > tree/deep/new"),
    },
    "refused": {
        "FileIO": lambda name: refused(lambda name: io.FileIO(name, "w"), name),
        "class.db": lambda name: refused(sqlite3.Connection, name),
        "system": lambda name: refused(lambda name: os.system(f"echo new >> {name}"), name),
        "sed": lambda name: refused(shell('sed -i s/p/q/ "$1"'), name),
    },
}

if __name__ == "__main__":
    for group in sys.argv[1:]:
        for name, way in WAYS[group].items():
            way(name)
    torch.manual_seed(0)
    model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
    model(torch.rand(8, 2)).sum().backward()
    with open("new checkpoint", "wb") as file:
        torch.save(model.state_dict(), file)
