"""`check` as the command runs it, in a process of its own."""

import ast
import contextlib
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests import machine
from tests.scripts.conftest import ENVIRONMENT

pytestmark = [pytest.mark.long, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

VANDAL = Path(__file__).with_name("programs") / "vandal.py"
NO_GPUS = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
COMMAND = (sys.executable, "-m", "dpfast")
# The way of Windows and macOS: no fork, and no help from the kernel.
ELSEWHERE = (
    *(sys.executable, "-c"),
    """if True:
    import runpy
    from dpfast.scripts.sandbox import supervisor
    supervisor._FORKS = False
    runpy.run_module("dpfast", run_name="__main__")
    """,
)
# Many checks for the price of one start-up: each line of stdin is a command line, and gets a fork.
BATCH = (
    *(sys.executable, "-c"),
    """if True:
    import contextlib, os, sys, torch._dynamo
    from dpfast.__main__ import main
    for line in sys.stdin.read().splitlines():
        if not os.fork():
            os._exit(main(["check", *line.split()], contextlib.ExitStack(), supervised=True))
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    """,
)
MODEL = """
import atexit, os, signal, subprocess, sys, time, torch
torch.manual_seed(0)
model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(steps):
    for _ in range(steps):
        model(torch.rand(8, 2)).sum().backward()
        optimizer.step()
"""


def start(folder, *words, env=NO_GPUS, **how):
    return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, check=False, **how)


def state(path):
    status = path.lstat()
    return path.read_bytes(), status.st_ino, status.st_mode, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns


def is_running(process):
    """One that was killed closes its pipes a moment before it is a zombie. By then it has the flag PF_EXITING."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        status, *_, flags = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[:7]
        return status not in "ZX" and not int(flags) & 4
    return False


@pytest.mark.parametrize(
    ("command", "group"), [(COMMAND, "native"), (ELSEWHERE, "refused")], ids=["linux", "elsewhere"]
)
def test_no_way_of_writing_changes_an_existing_file(tmp_path, command, group):
    pytest.importorskip("safetensors")
    tables = [node for node in ast.walk(ast.parse(VANDAL.read_text())) if isinstance(node, ast.Dict)][1:4]
    files = {tmp_path / key.value for table in tables for key in table.keys} | {tmp_path / "top level"}
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".db":
            with contextlib.closing(sqlite3.connect(path)) as database:
                database.executescript("create table runs (id); insert into runs values (1)")
        else:
            path.write_text("precious")
    before = {path: state(path) for path in files}
    result = start(tmp_path, *command, "check", VANDAL, "python", group)
    assert result.returncode == 0, result.stderr
    assert len(before) > 40
    assert [path.name for path in files if state(path) != before[path]] == []
    assert (tmp_path / "logs/deep/new").exists()
    assert not [*tmp_path.glob("*.db-*"), *tmp_path.glob("new checkpoint")]
    assert result.stdout == "said\n" * (group == "native")


@pytest.mark.parametrize("command", [COMMAND, ELSEWHERE], ids=["linux", "elsewhere"])
def test_script_is_stopped_with_no_last_words_and_leaves_no_process(script, tmp_path, command):
    script("a week of training", "last.pt")
    daemon = "setsid " * (command is COMMAND) + "sleep 100 & echo $!"
    path = script(f"""{MODEL}
class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        try:
            while True: yield os.getpid()
        finally: print("worker's finally")
rows = iter(torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context="fork"))
print(os.getpid(), int(next(rows)), int(next(rows)), subprocess.Popen(["sleep", "100"]).pid, flush=True)
os.system({daemon!r})
atexit.register(print, "exit handler")
signal.signal(signal.SIGTERM, lambda *_: print("signal handler"))
try: train(1000)
except BaseException: print("except")
finally:
    print("finally")
    with open("last.pt", "wb") as file: torch.save(model.state_dict(), file)
""")
    result = start(tmp_path, *command, "check", "--trust-programs", path, timeout=90)
    assert result.returncode == 0, result.stderr
    assert [is_running(int(word)) for word in result.stdout.split()] == [False] * 5
    assert (tmp_path / "last.pt").read_text() == "a week of training"


def test_every_kind_of_failure_gives_2(script, tmp_path):
    script("a week of training", "last.pt")
    endings = [
        *("sys.exit(1)", "sys.exit('no data')", "os._exit(0)", "os._exit(1)", "raise KeyboardInterrupt"),
        *("raise GeneratorExit", "os.kill(os.getpid(), signal.SIGKILL)", "os.execvp('rm', ['rm', 'last.pt'])"),
        *("sys.stderr.close(); 1 / 0", "try: 1 / 0\nfinally: torch.save(1, 'last.pt')", "syntax error"),
    ]
    lines = [script(f"{MODEL}model(torch.rand(8, 2))\n{code}", f"{at}.py").name for at, code in enumerate(endings)]
    script(f"{MODEL}train(3)\ntorch.save(1, 'last.pt')")
    for package, code in {"broken": "import not_installed", "rude": "os.remove('last.pt'); raise ValueError"}.items():
        (tmp_path / package).mkdir()
        script(f"import os; {code}", f"{package}/__init__.py")
        lines.append(f"-m {package}.train")
    result = start(tmp_path, *BATCH, input="\n".join([*lines, "-m train.py", "-m train"]))
    assert result.stdout.split() == ["2"] * (len(lines) + 1) + ["0"], result.stderr
    assert "There is no module 'train.py'. Leave out -m." in result.stderr
    assert "killed by signal 9" in result.stderr
    assert (tmp_path / "last.pt").read_text() == "a week of training"


@pytest.mark.virtual
def test_launcher_that_has_started_cuda_is_no_obstacle(script, tmp_path):
    script("a week of training", "last.pt")
    path = script(f"{MODEL}os.system('rm last.pt'); model.to('{machine.lanes(1)[0]}'); train(20)")
    result = start(tmp_path, sys.executable, "-m", "tests.vgpu", *COMMAND[1:], "check", path, env=ENVIRONMENT)
    assert (result.returncode, (tmp_path / "last.pt").read_text()) == (0, "a week of training"), result.stderr


def test_check_that_is_told_to_end_takes_the_script_along(script, tmp_path):
    path = script("import os, time\ntry: print(os.getpid(), flush=True); time.sleep(100)\nfinally: print('finally')")
    with subprocess.Popen([*COMMAND, "check", path], env=NO_GPUS, stdout=subprocess.PIPE, text=True) as check:
        child = int(check.stdout.readline())
        check.send_signal(signal.SIGTERM)
        assert (check.wait(), check.stdout.read(), is_running(child)) == (2, "", False)
