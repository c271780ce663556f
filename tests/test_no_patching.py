"""Making and calling a wrapper leaves every other library as it was."""

import subprocess
import sys

import pytest

from dpfast.lanes.workspaces import IS_UNLOCKED
from tests import machine
from tests.scripts.conftest import ENVIRONMENT

# A process of its own, since an earlier test's wrapper would have made a lasting change already.
PROGRAM = """
from tests import machine

import builtins, contextlib, copy, copyreg, sys, types

import torch
from torch import nn

with contextlib.suppress(ModuleNotFoundError):
    import diffusers, transformers  # their other modules load on demand, so a patch of one needs an import hook


def snapshot():
    \"\"\"The functions and classes in each module, the members of those classes, and Python's own hooks.\"\"\"
    found = {}
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), types.ModuleType) or name.startswith(("dpfast", "tests", "__main__")):
            continue
        for key, value in list(types.ModuleType.__getattribute__(module, "__dict__").items()):
            if callable(value) or hasattr(builtins, key):
                found[name, key] = value
            if issubclass(type(value), type):
                found.update({(name, key, member): own for member, own in vars(value).items() if is_code(own)})
                found[name, key, "bases"] = value.__bases__
    hooks = sys.meta_path, sys.path_hooks, copyreg.dispatch_table.values(), (sys.gettrace(), sys.getprofile())
    return found, [list(own) for own in hooks]


def is_code(value):
    return callable(value) or hasattr(type(value), "__get__")


def is_ours(value):
    code = getattr(value, "__code__", None) if type(value) is types.FunctionType else None
    return code is not None and code.co_filename.startswith(dpfast.__path__[0])


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0) / len(x)


lanes = machine.lanes(2)
modules = [nn.Sequential(nn.Linear(4, 4), last).to(lanes[0]) for last in (nn.Tanh(), Centre())]
x = torch.randn(6, 4, device=lanes[0])
modules[0](x).sum().backward()
torch.optim.SGD(modules[0].parameters()).step()  # torch wraps an optimizer's step when the first one is made
before, hooks_before = snapshot()

import dpfast

for module in modules:
    model = copy.deepcopy(dpfast.FastDataParallel(module, lanes, outputs="sharded"))
    for _ in range(3):
        model(x).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    print(bool(model.report().ran_once))
after, hooks_after = snapshot()
changed = {key for key, value in before.items() if after.get(key) is not value}
added = {key for key in after.keys() - before.keys() if is_ours(after[key])}
print(hooks_after == hooks_before, *sorted({key[-1] for key in changed | added}))
"""


@pytest.mark.long
def test_no_function_class_or_import_hook_changes():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=ENVIRONMENT, capture_output=True, text=True, check=False
    )
    # Before 2.10 torch can crash unless dpfast learns when this one is called.
    known = ["_cuda_clearCublasWorkspaces"] * (IS_UNLOCKED and machine.KIND != "cpu")
    assert result.stdout.split() == ["False", "True", "True", *known], result.stdout + result.stderr
