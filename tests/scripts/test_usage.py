"""What `run` says of a script's wrappers, and when."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests import machine
from tests.scripts.conftest import ENVIRONMENT

LANES = f"device_ids={[str(lane) for lane in machine.lanes(2)]}"
START = f"""
import torch
from torch import nn

class Base(nn.Linear):
    def __init__(self): super().__init__(4, 4, device="{machine.lanes(1)[0]}")
    def loss(self, x): return self(x).mean()
def make(name): return type(name, (Base,), {{}})()
x = torch.randn(8, 4, device="{machine.lanes(1)[0]}")
"""
LINE = START.count("\n") + 1


def by_class(result):
    return {part.partition(":")[0]: part for part in result.err.split("dpfast: ")[1:]}


def test_each_way_of_missing_the_wrapper_is_named_with_its_line(command, script):
    path = script(f"""{START}good = nn.DataParallel(make("Good"))
nn.DataParallel(dropped := make("Dropped"))
module = nn.DataParallel(make("CallsModule"))
method = nn.DataParallel(make("CallsMethod"))
def wrap(model): model = nn.DataParallel(model)
wrap(local := make("Local"))
early = nn.DataParallel(make("CalledOnce")); early(x)
again = nn.DataParallel(nn.DataParallel(make("WrappedAgain")).module)
nested = nn.DataParallel(nn.Sequential(nn.DataParallel(make("Inner"))))
tied = nn.DataParallel(make("Tied")); tied.module.weight = good.module.weight
with torch.no_grad(): tied(x)
models = [good, dropped, module.module, local, early.module, again, nested]
optimizer = torch.optim.SGD(nn.ModuleList([*models, method]).parameters(), 0.1)
for _ in range(4):
    (sum(model(x).mean() for model in models) + method.module.loss(x)).backward()
    optimizer.step()
""")
    said = by_class(command("run", "--option", LANES, path))
    faults = [("Dropped", 1, "was dropped"), ("CallsModule", 2, "was never called"), ("CallsMethod", 3, "was never")]
    for name, line, words in [*faults, ("Local", 4, "was dropped"), ("CalledOnce", 6, "is bypassed")]:
        assert said.pop(name).startswith(f"{name}: The wrapper that {path}:{LINE + line} made {words}")
    assert sorted(said) == ["Good", "Sequential", "Tied", "WrappedAgain"]
    assert not [text for text in said.values() if "The wrapper that" in text]


@pytest.mark.parametrize(("step", "calls"), [("optimizer.step()", 3), ("pass", 8)])
def test_one_status_line_comes_after_the_first_few_steps(command, script, step, calls):
    path = script(f"""{START}model, spare = nn.DataParallel(make("Net")), nn.DataParallel(make("Spare"))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(12):
    model(x).sum().backward(); print("call", file=__import__("sys").stderr); {step}
""")
    lines = command("run", "--option", LANES, path).err.splitlines()
    assert [at for at, line in enumerate(lines) if line.startswith("dpfast status: ")] == [calls]
    assert "Net has its rows cut as 4 on" in lines[calls]
    assert f"Spare's wrapper, made at {path}:{LINE}, has not been called yet" in lines[calls]


def test_calls_that_ran_once_are_named_with_their_line_and_what_was_joined(command, script):
    path = script(f"""{START}class Ranks(Base):
    def forward(self, x): return super().forward(x).sort(0).values if self.training else super().forward(x)
model = nn.DataParallel(Ranks())
for _ in range(9): model(x)
model.eval()(x)
""")
    status, summary = command("run", "--option", LANES, path).err.split("dpfast: Ranks: ")
    assert re.search(rf"has run once because .* at train.py:{LINE + 1}\n", status)
    assert "9 of 10 calls ran once, on the whole batch; joined for sort" in summary
    assert re.search(rf"9 because .*sort.* at train.py:{LINE + 1}\n", summary)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Callback replaces")
def test_subclass_with_its_own_steps_is_named(command, script):
    path = script(f"""{START}class Callback(nn.DataParallel):
    def __init__(self, module): super().__init__(module)
    def replicate(self, module, device_ids): return super().replicate(module, device_ids)
Callback(make("Net"))(x)
""")
    assert command("run", path).err.startswith(f"dpfast: Net: Callback, made at {path}:{LINE + 3}, splits its calls")


@pytest.mark.long
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_gets_the_summary_even_from_a_script_that_hangs(script):
    path = script("""
        import ctypes, multiprocessing, signal, time, torch
        torch.nn.DataParallel(torch.nn.Linear(2, 2))(torch.ones(4, 2))
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(99,))
            child.start(); child.terminate(); child.join()
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        print(child.exitcode, signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, flush=True)
        libc.pthread_mutex_lock(mutex)
    """)
    words = [sys.executable, "-m", "dpfast", "run", "--option", "device_ids=cpu,cpu", path]
    with subprocess.Popen(words, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            assert run.stdout.readline() == "-15 True\n"
            run.terminate()
            assert run.wait(30) == -signal.SIGTERM
            assert run.stderr.read().count("dpfast: Linear: 1 call of 4 rows") == 1
        finally:
            run.kill()
