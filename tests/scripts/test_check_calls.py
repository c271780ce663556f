"""How far `check` goes into a script, and what it says of the rest."""

import pytest

from tests import machine
from tests.scripts.conftest import graded

HOME = machine.lanes(1)[0]
START = f"""
import torch
from torch import nn

class Sound(nn.Linear):
    def __init__(self): super().__init__(2, 2, device="{HOME}")
class Centre(Sound):
    def forward(self, x): return super().forward(x - x.mean(0))
class CentreInEval(Sound):
    def forward(self, x): return super().forward(x if self.training else x - x.mean(0))
def batch(): return torch.randn(8, 2, device="{HOME}")
def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        print("step")
        optimizer.step()
"""
LINE = START.count("\n") + 1


def verdicts(result):
    return graded(result.err)


def gaps(result):
    return result.err.partition("Not covered:\n")[2]


@pytest.mark.parametrize(
    ("dummy", "steps"),
    [
        ("model(batch()[:1])", 1),
        ("for _ in range(40): model(batch() * 0)", 1),
        ("model(batch() * 0); torch.save(1, __file__)", 1),
        ("for value in range(5): model(batch() * 0 + value)", 99),
    ],
)
def test_dummy_batch_hides_nothing(command, script, dummy, steps):
    result = command("check", script(f"{START}model = nn.DataParallel(Centre())\n{dummy}\ntrain(model, {steps})"))
    assert (result.status, verdicts(result)[0]) == (1, "WRONG: Centre.forward, in training mode")


def test_dummy_batch_does_not_pass_for_one_that_cannot_be_checked(command, script):
    code = """import itertools
runs = itertools.count(1)
class Noisy(Sound):
    def forward(self, x): return x * next(runs)
m = nn.DataParallel(Noisy()); m(batch() * 0); m(batch())
"""
    result = command("check", script(START + code))
    assert (result.status, verdicts(result)) == (2, ["unchecked: Noisy.forward, in training mode"])


def test_sound_script_gets_three_steps_and_one_check_in_each_mode(command, script):
    result = command("check", script(f"{START}train(nn.DataParallel(Sound()), 99)"))
    assert (result.status, result.out, result.err.count("checking")) == (0, "step\n" * 3, 2)
    assert "Sound.forward, in eval mode, on the script's own input" in gaps(result)
    assert "What the script does later" in gaps(result)


@pytest.mark.parametrize(("steps", "status"), [(7, 1), (99, 2)])
def test_second_wrapper_is_waited_for_or_named(command, script, steps, status):
    path = script(f"{START}a, b = nn.DataParallel(Sound()), nn.DataParallel(Centre())\ntrain(a, {steps}); train(b, 1)")
    result = command("check", path)
    assert (result.status, result.out.count("step")) == (status, min(steps + 1, 10))
    assert (f"Centre: The wrapper that {path}:{LINE} made had not been called" in gaps(result)) == (status == 2)


@pytest.mark.parametrize(
    ("code", "wrong"),
    [
        ("train(model, 1); model.eval(); model(batch())", ["WRONG: CentreInEval.forward, in eval mode"]),
        ("train(model, 99)", ["WRONG: CentreInEval.forward, in eval mode, on a training batch"]),
        ("train(model, 1); assert model.module.training", []),
    ],
)
def test_eval_mode_is_checked_unless_the_script_has_none(command, script, code, wrong):
    result = command("check", script(f"{START}model = nn.DataParallel(CentreInEval())\n{code}"))
    assert (result.status, verdicts(result)[1:]) == (len(wrong), wrong)


def test_eval_mode_that_needs_other_input_is_named_and_no_alarm(command, script):
    code = "CentreInEval.forward = lambda self, x: Sound.forward(self, x if self.training else x.prompt)\n"
    result = command("check", script(f"{START}{code}train(nn.DataParallel(CentreInEval()), 99)"))
    assert result.status == 0
    assert "in eval mode, which a training batch does not suit" in gaps(result)


SUBCLASSES = """
class Callback(nn.DataParallel):
    def replicate(self, module, device_ids): return super().replicate(module, device_ids)
class OwnForward(nn.DataParallel):
    def forward(self, x):
        inputs, _ = self.scatter((x,), {}, self.device_ids)
        return self.gather(self.parallel_apply(self.replicate(self.module, self.device_ids), inputs, None), 0)
class Mending(nn.DataParallel):
    def scatter(self, inputs, kwargs, device_ids): return super().scatter(inputs, kwargs, device_ids[:1])
class Reversing(nn.DataParallel):
    def gather(self, outputs, device): return super().gather(outputs[::-1], device)
"""


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("model", "status"),
    [
        *(("Callback(Centre())", 1), ("Callback(Sound())", 0), ("OwnForward(Centre())", 1), ("OwnForward(Sound())", 0)),
        *(("Mending(Centre())", 0), ("Reversing(Sound())", 1)),
    ],
)
def test_subclass_is_judged_by_its_own_code(command, script, model, status):
    result = command("check", script(f"{START}{SUBCLASSES}train({model}, 1)"))
    assert (result.status, len(verdicts(result)), "--option" in result.err) == (status, 1, False), result.err


def test_no_half_checkpoint_is_left_to_resume_from(command, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script(f"""{START}import os, pathlib, time
os.mkdir("run"); pathlib.Path("run/log").touch(); time.sleep(0.02)
train(model := nn.DataParallel(Sound()), 1)
os.mkdir("run/step-1"); pathlib.Path("run/step-1/config.json").touch()
torch.save(model.state_dict(), "run/step-1/weights.pt"); torch.save(1, "run/last.pt")
""")
    assert command("check", "train.py").status == 0
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["log"]


@pytest.mark.long
@pytest.mark.cuda
def test_trainer_is_sound(command, script, tmp_path):
    pytest.importorskip("transformers")
    path = script(f"""
        import transformers as hf
        rows = [{{"input_ids": [row % 30, 2, 3], "labels": [1, row % 7, -100 if row % 3 else 4]}} for row in range(400)]
        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, n_positions=8))
        arguments = hf.TrainingArguments({str(tmp_path)!r}, per_device_train_batch_size=17, report_to=[])
        hf.Trainer(model, arguments, train_dataset=rows).train()
    """)
    result = command("check", path)
    assert (result.status, verdicts(result)) == (0, ["ok: GPT2LMHeadModel.forward, in training mode"]), result.err
