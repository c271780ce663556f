"""The grade that `check` gives a script, by its own loss and on its whole batch."""

import re
import shlex

import pytest
import torch

from tests import machine
from tests.call.test_balance import MIB, leave_free
from tests.scripts.conftest import graded

HOME = machine.lanes(1)[0]
SEVERAL = pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs")
START = f"""
import torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
device, ids = torch.device("{HOME}"), list(range(4))
def wrap(module): return nn.DataParallel(module.to(device), ids)
def train(model, loss, steps=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
class Tagger(nn.Embedding):
    def __init__(self, reduction="mean"): super().__init__(9, 5); self.reduction = reduction
    def forward(self, words, tags):
        logits = super().forward(words).flatten(0, 1)
        return F.cross_entropy(logits, tags.flatten(), reduction=self.reduction), (tags >= 0).sum()
words, tags = torch.randint(9, (40, 6)).to(device), torch.randint(5, (40, 6)).to(device)
padded = tags.clone(); padded[33:, 1:] = -100
x = torch.randn(8, 4).to(device)
"""
LINE = START.count("\n") + 1


@pytest.fixture
def check(command, script):
    def check(code, *flags):
        result = command("check", *flags, script(START + code))
        result.grades = [line.partition(":")[0] for line in graded(result.err)]
        result.flags = shlex.split(result.err.partition("use: dpfast run")[2])
        result.gaps = result.err.partition("Not covered:\n")[2]
        return result

    return check


def tagger(loss, tags="tags", reduction="mean", steps=1):
    return f"""model = wrap(Tagger("{reduction}"))
def loss():
    l, n = model(words, {tags})
    {loss}
train(model, loss, {steps})"""


SOUND = {
    "mean": tagger("return l.mean()"),
    "sum of sums": tagger("return l.sum()", reduction="sum"),
    "sum over the GPUs' count": tagger("return l.sum() / len(ids) / 3"),
    "Python's sum": tagger("return sum(l.view(-1)) / l.numel()"),
    "in place, and scaled": tagger("l = l.mean(); l *= 65536; total = torch.zeros(()).to(l); total += l; return total"),
    "two calls": tagger("return (l + model(words, tags)[0]).sum()", reduction="sum"),
    "weighted by tokens": tagger("return (l * n).sum() / n.sum()", "padded", steps=9),
    "sum over tokens": tagger("return l.sum() / n.sum()", "padded", "sum"),
}
WRONG = {
    "sum of means": (tagger("return l.sum()"), "weighs 4 times what it does on one device: forward returns a mean"),
    "mean of sums": (tagger("return l.mean()", reduction="sum"), "Take their sum()"),
    "a slight term": (tagger("return 1000 + 1e-4 * l.sum()"), "weighs 4 times"),
    "padding in the last rows": (tagger("return l.mean()", "padded"), "a mean of means over unequal"),
}


@pytest.mark.parametrize("code", SOUND.values(), ids=SOUND)
@pytest.mark.long
def test_a_loss_that_combines_the_gpus_numbers_rightly_passes(check, code):
    result = check(code)
    assert (result.status, result.grades) == (0, ["ok"]), result.err
    assert ("combines" in result.gaps) == ("sum(l." in code and torch.cuda.device_count() < 2)


@pytest.mark.parametrize(("code", "words"), WRONG.values(), ids=WRONG)
def test_a_loss_that_does_not_fails_and_its_mend_passes(check, code, words):
    result = check(code)
    assert (result.status, result.grades) == (1, ["WRONG"]), result.err
    assert words in result.err
    assert "mends this" in result.err
    assert check(code, *result.flags or ["--option", "legacy=False"]).status == 0


@SEVERAL
@pytest.mark.long
def test_backward_with_one_gradient_for_each_gpu_is_a_sum(check):
    assert check("wrap(Tagger())(words, tags)[0].backward(torch.ones(4).to(device))").grades == ["WRONG"]


@SEVERAL
@pytest.mark.long
def test_backward_from_one_loss_for_each_gpu_is_blamed_on_the_split(check):
    result = check(tagger("return l"))
    assert (result.status, result.grades, result.flags) == (2, ["CRASHES"], ["--option", "whole_batch=True"])


@pytest.mark.long
def test_a_loss_that_cannot_be_followed_is_named(check):
    result = check(tagger("return torch.utils.checkpoint.checkpoint(torch.mean, l, use_reentrant=True)"))
    assert result.status == 0, result.err
    assert "how the script's loss combines the GPUs' numbers" in result.gaps


@pytest.mark.long
def test_the_script_sees_its_loss_as_a_plain_tensor(check, command, script):
    uses = (
        "print(l, f'{l.mean():.3f}', l.tolist(), n.shape, l.detach().cpu().numpy(), copy.deepcopy(n), l.view(1, -1).T)"
    )
    code = "import copy\n" + tagger(f"{uses}; return l.mean()", steps=2)
    assert check(code).out == command("run", script(START + code)).out != ""


NORMALISED = """
net = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)).to(device)
images = (torch.randn(200, 2, 2, 2) + torch.randn(200, 2, 1, 1)).to(device)
one, split = net(images), torch.cat([net(part) for part in images.chunk(4)])
print(f"{(one - split).abs().max() / one.abs().max():.2g}")
"""


def test_batchnorm_is_graded_with_its_gap_at_the_real_shard_and_may_be_allowed(check):
    code = f"{NORMALISED}model = wrap(net); train(model, lambda: model(images).square().mean())"
    result = check(code)
    assert (result.status, result.grades, result.flags) == (1, ["BATCHNORM"], ["--option", "sync_batchnorm=True"])
    assert f"from 50 of the 200 rows. The outputs differ by {result.out.strip()} of" in result.err
    allowed = check(code, "--allow", "batchnorm")
    assert (allowed.status, allowed.grades, allowed.flags) == (0, ["BATCHNORM"], [])


@pytest.mark.long
def test_allowing_batchnorm_hides_no_other_fault(check):
    code = f"{NORMALISED}net.append(nn.Softmax(0)); model = wrap(net); train(model, lambda: model(images)[0, 0])"
    result = check(code, "--allow=batchnorm")
    assert (result.status, result.grades, result.flags) == (1, ["WRONG"], [])
    assert "dpfast run mends this." in result.err


@pytest.mark.long
def test_batchnorm_on_one_row_crashes_even_if_it_is_allowed(check):
    result = check("wrap(nn.BatchNorm1d(4))(x[:4])", "--allow", "batchnorm")
    assert result.grades == ["CRASHES"], result.err
    assert (result.status, result.flags) == (1, ["--option", "sync_batchnorm=True"])


PINNED = {
    "attribute": "self.table",
    "device": "torch.zeros(x.shape).to(device)",
}


@SEVERAL
@pytest.mark.parametrize("tensor", PINNED.values(), ids=PINNED)
@pytest.mark.long
def test_a_tensor_that_is_pinned_to_one_gpu_crashes_or_is_said_to_be_unseen(check, tensor):
    code = f"""class Net(nn.Linear):
    def forward(self, x): return super().forward(x + {tensor})
net = Net(4, 2); net.table = torch.ones(4).to(device)
model = wrap(net); train(model, lambda: model(x).mean())
"""
    result = check(code)
    assert (result.status, result.grades) == (1, ["CRASHES"])
    assert f"It raises RuntimeError at train.py:{LINE + 1}: " in result.err
    assert re.search(r"dpfast run mends this.\n  In this call the fullest GPU then peaks at [\d.]+ MiB", result.err)
    alone = check(f"ids = [0]\n{code}")
    assert (alone.status, "a tensor that forward pins to one would not show" in alone.gaps) == (0, True)


@pytest.mark.long
def test_a_crash_in_validation(check):
    result = check("""class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) if self.training else super().forward(x)[:, : int(x.max())]
model = wrap(Net(4, 9)); train(model, lambda: model(x).mean())
with torch.no_grad(): model.eval()(torch.arange(1.0, 9)[:, None].expand(8, 4).to(device))
""")
    assert (result.status, result.grades) == (1, ["ok", "CRASHES"]), result.err


@pytest.mark.long
def test_a_module_that_never_repeats_itself_gets_no_grade(check):
    forward = "lambda x, runs=itertools.count(): x + next(runs)"
    result = check(f"import itertools\nnet = nn.Identity(); net.forward = {forward}\nwrap(net)(x)")
    assert (result.status, result.grades) == (2, ["unchecked"])


@pytest.mark.long
def test_noise_is_held_constant_in_torchs_own_threads(check):
    result = check("""class Net(nn.Linear):
    def forward(self, x): return F.dropout(super().forward(x)) + torch.randn_like(x)
wrap(Net(4, 4))(x)
""")
    assert (result.status, "training only" in result.gaps) == (0, False), result.err


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.long
def test_noise_that_escapes_in_torchs_own_threads_is_no_alarm(check):
    result = check("m = wrap(torch.jit.script(nn.Sequential(nn.Dropout()))); m(x); assert m.module(x).eq(0).any()")
    assert result.status == 0, result.err


@pytest.mark.long
def test_a_check_costs_at_most_ten_steps_and_leaves_the_script_its_weights(check, command, script):
    code = """import os
class Net(Tagger):
    def forward(self, words, tags):
        self.weight.data.mul_(0.9)
        os.write(tally, b"." * len(words))
        return super().forward(words, tags)[0] + 0 * F.dropout(self.weight[0, 0])
tally = os.open(__file__ + ".rows", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
model = wrap(Net())
train(model, lambda: (print(model.module.weight.sum().item()), model(words, tags).mean())[1], 99)
"""
    result, rows = check(code), script("", "other").with_name("train.py.rows")
    assert 3 * 40 < rows.stat().st_size <= 10 * 40
    rows.unlink()
    assert command("run", script(START + code.replace("99", "3"))).out == result.out


DEEP = """
net = nn.Sequential(nn.Conv2d(1, 16, 1), *[nn.Tanh() for _ in range(12)], nn.AdaptiveAvgPool2d(1))
model = wrap(net); train(model, lambda: model(torch.randn(16, 1, 128, 128)).mean())
"""
HEAVY = """
model = wrap(nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(2)]))
train(model, lambda: model(x.repeat(1, 512)).mean())
"""


@pytest.mark.long
@pytest.mark.virtual
@pytest.mark.parametrize(
    ("code", "size", "flags", "rows"),
    [(DEEP, 110, (), "all"), (DEEP, 50, ("--option", "micro_batch=1"), "some"), (HEAVY, 160, (), "all")],
    ids=["split", "micro-batches", "weights"],
)
def test_a_job_that_fits_under_run_is_checked(check, code, size, flags, rows):
    leave_free(*[size * MIB] * 4)
    result = check(code, *flags)
    assert (result.status, "the rows after the first" in result.gaps) == (0, rows == "some"), result.err


@pytest.mark.long
@pytest.mark.virtual
def test_a_job_that_does_not_fit_gets_the_diagnosis(check):
    leave_free(*[200 * MIB] * 4)
    result = check("wrap(nn.Linear(4, 4))(x).new_empty(1 << 28)")
    assert (result.status, "cuda:0 ran out of memory in the loss" in result.err) == (2, True), result.err
