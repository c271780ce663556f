"""What captures and lanes must allow for in CUDA's libraries, allocators and pool of streams."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dpfast.lanes import workspaces
from dpfast.links import streams
from tests import machine
from tests.oracle import HOME, Function, assert_same_step, linear, mlp, pair, randn, wrap
from tests.replays import OnReplicas, one_warning, replays, strict

pytestmark = pytest.mark.cuda


@pytest.mark.virtual
@pytest.mark.skipif(torch.__version__ >= "2.15", reason="each product takes a workspace of its own")
@pytest.mark.parametrize("own_streams", [False, True])
def test_no_thread_takes_its_workspace_while_lanes_run(own_streams, monkeypatch):
    """Where torch's table of them has no lock, that can crash the process."""
    strict("cublas")
    monkeypatch.setattr(workspaces, "IS_UNLOCKED", True)
    growths = []

    def multiply(x):
        result, before = x.new_empty(len(x), len(x)), torch.cuda.memory_allocated(x.device)
        torch.mm(x.detach(), x.detach().T, out=result)
        growths.append((threading.get_ident(), torch.cuda.memory_allocated(x.device) - before > 1 << 20))

    def forward(self, x):
        multiply(x)
        (y := x * self.gain).register_hook(multiply)
        return y

    model = wrap(OnReplicas(forward, gain=nn.Parameter(randn(4))), 3)
    own = [torch.cuda.Stream(device) for device in machine.lanes(3)] if own_streams else []
    model(randn(6, 4)).sum().backward() if own else None
    streams.fence([*own, *streams.current(machine.lanes(3))])
    with streams.using(own):
        for _ in range(2):
            model.zero_grad()
            model(randn(6, 4)).sum().backward()
            torch._C._cuda_clearCublasWorkspaces()  # as Lightning does between runs
    streams.fence([*own, *streams.current(machine.lanes(3))])
    assert len({thread for thread, _ in growths}) >= 6
    assert not any(grew for _, grew in growths)


def test_a_replay_survives_the_freeing_of_all_workspaces():
    strict("cublas")
    pairs = []
    for _ in range(2):
        pairs.append(pair(mlp(), 2, graphs=True))
        for _ in range(3):
            assert_same_step(*pairs[-1], randn(6, 4))
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        for model, bare in pairs:
            assert_same_step(model, bare, randn(6, 4))
    assert [replays(model) for model, _ in pairs] == [3, 2]


ASYNC = """if True:
    import torch, dpfast
    torch.manual_seed(0)
    network = torch.nn.Linear(4, 4).cuda()
    model, x = dpfast.FastDataParallel(network, [0], graphs=True), torch.randn(6, 4).cuda()
    for _ in range(4):
        torch.testing.assert_close(model(x), network(x))
    print(model.report().not_replayed)
"""


@pytest.mark.long
def test_graphs_are_refused_under_the_stream_ordered_allocator(tmp_path):
    (script := tmp_path / "train.py").write_text(ASYNC)
    virtual = ["-m", "tests.vgpu", "--devices", "1", "--strict"] * (machine.KIND == "virtual")
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    command, root = [sys.executable, *virtual, script], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "cudaMallocAsync, and a capture needs the native one': 4" in done.stdout.replace('"', "'")
    assert done.stderr.count("DpfastWarning") == 1


def test_ops_that_only_a_capture_runs_are_reported():
    def forward(self, x):
        return self.net(x.clone().abs() if torch.cuda.is_current_stream_capturing() else x)

    model, bare = pair(Function(forward, net=linear()), 2, graphs=True)
    with one_warning("ops that an eager call does not: abs and clone"):
        for _ in range(4):
            assert_same_step(model, bare, randn(4, 4).abs())
    assert replays(model) == 2


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_an_rnn_that_flattens_its_weights_leaves_the_users_in_place_and_is_replayed(frozen, monkeypatch):
    if machine.KIND == "virtual":
        from tests.vgpu.ops import flattening

        monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flattening.flatten_parameters)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.head(self.rnn(x)[0])

    rnn = nn.GRU(4, 4, batch_first=True, dtype=torch.float64, device=HOME).requires_grad_(not frozen)
    model, bare = pair(Function(forward, rnn=rnn, head=linear()), 2, graphs=True)
    addresses = [weight.data_ptr() for weight in rnn.parameters()]
    for _ in range(5):
        x = randn(4, 3, 4)
        with torch.set_grad_enabled(frozen):
            assert_close(model(x), bare(x))
        assert [weight.data_ptr() for weight in rnn.parameters()] == addresses
    assert replays(model) == 3


def test_no_stream_that_users_get_is_one_of_ours():
    ours = {streams.side(HOME, role) for role in ("capture", "in", "upload")}
    theirs = {torch.cuda.Stream(HOME, priority=priority) for priority in (0, -1) for _ in range(64)}
    assert len(ours) == 3
    assert not ours & theirs
