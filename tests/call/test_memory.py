"""Running out of memory: what the error says, that its advice works, and `micro_batch="auto"`."""

import copy
import gc
import re
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dpfast
from dpfast import DpfastWarning, diagnose
from tests import vgpu
from tests.oracle import HOME, Function, assert_same_step, grads, linear, pair, randn, wrap
from tests.replays import OnReplicas
from tests.vgpu import MIB

pytestmark = pytest.mark.virtual


def hungry(self, x):
    """It keeps 6 MiB a row for backward, in blocks of 1 MiB a row."""
    hidden = self.net(x).exp().repeat(1, MIB // 32)
    for _ in range(6):
        hidden = hidden.relu()
    return hidden[:, :4].clone()


def leave_free(*mebibytes):
    """Beyond what cuBLAS takes."""
    wrap(linear(), len(mebibytes))(randn(4, 4)).sum().backward()
    gc.collect()
    torch.cuda.empty_cache()
    vgpu.set_memory([torch.cuda.memory_reserved(index) + size * MIB for index, size in enumerate(mebibytes)])


def rows_at_once(model):
    found = re.search(r"rows (\d+) at a time", repr(model.report()))
    return found and int(found[1])


def message_of(work, model):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        work()
    diagnose(caught.value, [model])
    text = str(caught.value)
    assert text.count("ran out of memory") == 1
    return text.partition("\ndpfast: ")[2]


def advice(text):
    """As keywords."""
    name, value = re.search(r'give FastDataParallel (\w+)="?(\w+)', text).groups()
    assert f"--option {name}={value}" in text
    return {name: int(value) if value.isdigit() else value}


def held(text, name):
    return int(re.search(rf"{name} (\d+) MiB", text)[1])


@pytest.mark.parametrize(("rows", "place"), [(48, "forward"), (28, "backward")])
def test_activations_are_named_and_the_advice_works(rows, place):
    module, x = Function(hungry, net=linear()), randn(rows, 4)
    bare = copy.deepcopy(module)
    bare(x).sum().backward()
    leave_free(104, 104)
    model = wrap(module, 2)
    text = message_of(lambda: model(x).sum().backward(), model)
    assert re.match(rf"cuda:[01] ran out of memory in {place}\. Of its \d+ MiB, it held activations", text)
    assert "shard_optimizer" not in text
    module.zero_grad()
    wrap(module, 2, **advice(text))(x).sum().backward()
    assert_close(grads(module), grads(bare))


@pytest.mark.long
def test_optimizer_state_is_named_and_the_advice_works():
    module, x = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(12))).to(HOME), torch.randn(8, 1024)

    def train(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    leave_free(130, 180, 180, 180)
    model = wrap(module)
    text = message_of(lambda: train(model), model)
    assert text.startswith("cuda:0 ran out of memory in the optimizer's step")
    assert (held(text, "weights"), held(text, "gradients")) == (48, 48)
    assert held(text, "optimizer state") > 48
    assert "--option shard_optimizer=True" in text
    assert "micro_batch" not in text
    model = None
    gc.collect()
    with dpfast.patch(shard_optimizer=True):
        train(nn.DataParallel(module, [0, 1, 2, 3]))


def test_a_joined_output_is_named_and_the_advice_works():
    module, x = Function(lambda self, x: self.net(x).repeat(1, MIB // 32), net=linear()), randn(40, 4)
    leave_free(100, 100, 100, 100)
    model = wrap(module, outputs="gathered")
    text = message_of(lambda: model(x).sin().exp().mean().backward(), model)
    assert "in the loss" in text
    assert held(text, "a joined output") == 40
    wrap(module, **advice(text))(x).sin().exp().mean().backward()


def test_the_op_that_joins_a_sharded_output_is_named():
    model = wrap(Function(lambda self, x: self.net(x).repeat(1, MIB // 32), net=linear()))
    leave_free(70, 70, 70, 70)
    text = message_of(lambda: model(randn(40, 4)).cumsum(0).sum().backward(), model)
    assert held(text, "a joined output") == 40
    assert "cumsum" in text


def test_a_card_with_less_room_is_named_and_the_advice_works():
    module, x = Function(hungry, net=linear()), randn(24, 4)
    leave_free(300, 60)
    model = wrap(module, 2)
    text = message_of(lambda: model(x), model)
    assert text.startswith("cuda:1 ")
    wrap(module, 2, **advice(text))(x).sum().backward()


def test_where_no_option_helps_none_is_offered():
    module = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(12))).to(HOME)
    leave_free(30, 78)
    model = wrap(module, 2)
    text = message_of(lambda: model(torch.randn(8, 1024)).sum().backward(), model)
    assert "No option helps" in text


def test_other_errors_are_left_alone():
    error = RuntimeError("GPU 0 is on fire")
    diagnose(error, [wrap(linear())])
    assert error.args == ("GPU 0 is on fire",)


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.long)])
def test_auto_takes_many_rows_at_once_and_follows_the_free_memory(count):
    model, bare = pair(Function(hungry, net=linear()), count, micro_batch="auto")
    x = randn(24 * count, 4)
    bare(x).sum().backward()
    leave_free(*[128] * count)
    ballast, found = [], []
    for step in range(4):
        if step == 2:
            torch.cuda.empty_cache()
            ballast.append(torch.empty(64 * MIB, dtype=torch.uint8, device=HOME))
        model.zero_grad()
        model(x).sum().backward()
        assert_close(grads(model), grads(bare))
        found.append(rows_at_once(model))
    assert found[1] >= 128 / 8 / 2  # a row takes 6 MiB, and 2 more in backward
    assert 64 / 8 / 3 <= found[3] < found[1]


def test_auto_runs_short_rows_all_at_once_after_long_ones_and_keeps_nothing_alive():
    def forward(self, x):
        return self.net(x).exp().repeat(1, 1, MIB // 32).relu().relu().sum((1, 2))

    model, kernels = wrap(Function(forward, net=linear()), 1, micro_batch="auto"), []
    leave_free(80)
    gc.disable()
    try:
        before, module = torch.cuda.memory_allocated(), weakref.ref(model.module)
        for length in (1, 6, 1):
            model.zero_grad()
            with vgpu.trace() as trace:
                model(randn(6 + len(kernels), length, 4)).sum().backward()
            kernels.append(trace.total("kernels"))
        assert kernels[2] <= kernels[0] < kernels[1] / 2
        del model
        assert module() is None
        assert torch.cuda.memory_allocated() <= before
    finally:
        gc.enable()


def test_auto_adds_no_work_when_all_fits():
    counters = []
    for rows in (None, None, "auto"):  # the first also pays for what a process does once
        model = wrap(nn.Sequential(linear(), nn.BatchNorm1d(4).to(HOME, torch.float64)), 2, micro_batch=rows)
        wrap(linear(), 2)(x := randn(8, 4)).sum().backward()
        with vgpu.trace() as trace:
            for _ in range(3):
                model(x).sum().backward()
        counters.append([trace.total(kind) for kind in ("kernels", "bytes", "host_syncs")])
    assert counters[1] == counters[2]
    assert all(counters[1][:2])
    assert rows_at_once(model) is None


@pytest.mark.parametrize("build", [Function, OnReplicas])
@pytest.mark.parametrize("warm", [False, True])
def test_a_try_that_does_not_fit_leaves_no_trace(build, warm, request):
    if warm:  # beside another thread, a recomputation must try which generators to rewind
        request.addfinalizer((done := threading.Event()).set)
        threading.Thread(target=done.wait).start()

    def forward(self, x):
        self.total += 1
        self.log.append(0)
        return hungry(self, F.dropout(x) * self.total)

    module, x, results = build(forward, net=linear(), log=[]), randn(24, 4), []
    module.register_buffer("total", randn(()))
    auto, fixed = wrap(module, 1, micro_batch="auto"), copy.deepcopy(module)
    for _ in range(warm):
        auto(x), fixed(x)
    leave_free(128)
    for model in (auto, fixed):
        model = model if model is auto else wrap(fixed, 1, micro_batch=rows_at_once(auto))
        torch.manual_seed(1)
        (output := model(x)).sum().backward()
        results.append((output, grads(model), model.state_dict(), model.module.log, torch.cuda.get_rng_state()))
    assert rows_at_once(auto) < 24
    assert_close(*results)


def test_under_auto_a_loss_keeps_one_entry_for_each_gpu():
    def forward(self, x, labels):
        output = hungry(self, x)
        losses = {"mean": output.square().mean(), "sum": output.sum(), "targets": F.cross_entropy(output, labels) / 2}
        return losses | {"rows": output, "constant": self.net.bias.sum()}

    (ample, module), x = pair(Function(forward, net=linear()), 2), randn(37, 4)
    labels = torch.tensor([-100] * 12 + [1, -100, 2, 3, 0] * 5)
    model, results = wrap(module, 2, micro_batch="auto"), []
    for net in (ample, model):
        output = net(x, labels)
        (output["mean"] + output["sum"] + output["targets"] * output["constant"]).mean().backward()
        results.append((output, grads(net)))
        leave_free(100, 100)
    assert_close(*results)
    assert rows_at_once(model) < 12


def test_auto_warns_where_it_changes_batchnorm_and_gives_up_where_one_row_is_too_much():
    net = nn.Sequential(linear(), nn.BatchNorm1d(4).to(HOME, torch.float64))
    leave_free(100)
    with pytest.warns(DpfastWarning, match="BatchNorm takes its statistics"):
        wrap(Function(hungry, net=net), 1, micro_batch="auto")(randn(24, 4)).sum().backward()
    model = wrap(Function(lambda self, x: x.repeat(1, 4 * MIB)), 1, micro_batch="auto")
    assert "does not help" in message_of(lambda: model(randn(8, 4)), model)


def test_auto_on_the_cpu_runs_all_rows():
    module = nn.Linear(4, 4, dtype=torch.float64)
    model = dpfast.FastDataParallel(copy.deepcopy(module), ["cpu", "cpu"], micro_batch="auto")
    assert_same_step(model, module, randn(6, 4).cpu())
    with pytest.raises(ValueError, match='or "auto" or None'):
        wrap(module, micro_batch="most")


SCRIPT = """if True:
    import torch
    from torch import nn
    from tests import vgpu
    vgpu.set_memory([{memory} * vgpu.MIB] * 2)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 16, 1), *(nn.ReLU() for _ in range(12)), nn.AdaptiveAvgPool2d(1))
    model, x = nn.DataParallel(network.cuda()), torch.randn(26, 1, 128, 128).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        print(loss.item())
"""


@pytest.mark.long
def test_under_run_the_pasted_option_gives_the_losses_of_ample_memory(tmp_path):
    def run(memory, *options):
        (script := tmp_path / "train.py").write_text(SCRIPT.format(memory=memory))
        command = [sys.executable, "-m", "tests.vgpu", "--devices", "2", "-m", "dpfast", "run", *options, script]
        return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)

    error = run(200).stderr
    assert "ran out of memory in backward" in error
    cured, ample = run(200, *re.search(r"dpfast run (--option) (\w+=\w+)", error).groups()), run(2000)
    assert len(cured.stdout.split()) == 3, cured.stderr
    assert_close(*([float(loss) for loss in done.stdout.split()] for done in (cured, ample)), rtol=1e-5, atol=0)
