"""Two real processes on gloo. Starting them is slow, so one pair runs every scenario, and each test reads a result."""

from tests import machine, vgpu  # isort: skip - this file is also the ranks' script, so the virtual GPUs come first

import contextlib
import copy
import datetime as dt
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dpfast import FastDataParallel, ShardedTensor
from dpfast.distributed import all_gather
from examples import several_machines

pytestmark = pytest.mark.long

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
KINDS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def lanes_of(kind, rank):
    return [torch.device("cpu")] * 2 if kind == "cpu" else machine.lanes(4)[2 * rank : 2 * rank + 2]


def sample(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


class Encoder(nn.Module):
    def __init__(self, spare=False, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.reentrant = nn.Linear(4, 6), nn.Linear(6, 3), reentrant
        self.spare = nn.Linear(6, 3) if spare else None
        self.double()

    def forward(self, x, both=False):
        x = self.first(x).tanh()
        y = self.second(x) if self.reentrant is None else checkpoint(self.second, x, use_reentrant=self.reentrant)
        return y + self.spare(x) if both else y


def whole_batch_loss(embeddings):
    return (embeddings @ embeddings.T).logsumexp(1).mean()


def gradients(model):
    return [p.grad if p.grad is None else p.grad.cpu() for p in model.parameters()]


TRAININGS = {
    "plain": {},
    "sharded": {"lanes": {"outputs": "sharded"}},
    "no rows on one rank": {"rows": (0, 5)},
    "no_sync": {"accumulate": 3},
    "bucket views": {"ddp": {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}},
    "unused": {"model": {"spare": True}, "ddp": {"find_unused_parameters": True}},
    "used on one rank": {"model": {"spare": True}, "ddp": {"find_unused_parameters": True}, "both": (False, True)},
    "sharded, unused": {"lanes": {"outputs": "sharded"}, "ddp": {"find_unused_parameters": True}},
    "checkpoint": {"model": {"reentrant": False}},
    "micro_batch": {"lanes": {"micro_batch": 2}},
}


def train(kind, rank, name):
    """The gradients of three steps. With `rank=None`, one process runs the bare model on both ranks' rows."""
    case = {"rows": (7, 4), "both": (False, False), "accumulate": 1} | TRAININGS[name]
    model = Encoder(**case.get("model", {}))
    if rank is not None:
        lanes = lanes_of(kind, rank)
        wrapper = FastDataParallel(model.to(lanes[0]), lanes, **case.get("lanes", {}))
        model = DistributedDataParallel(wrapper, **case.get("ddp", {}))
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(3):
        for part in range(case["accumulate"]):
            inputs = [(sample(100 * step + 10 * part + r, case["rows"][r], 4), case["both"][r]) for r in range(2)]
            with model.no_sync() if rank is not None and part + 1 < case["accumulate"] else contextlib.nullcontext():
                if rank is None:
                    embeddings = torch.cat([model(*own) for own in inputs])
                else:
                    embeddings = model(*inputs[rank])
                    assert name != "sharded" or isinstance(embeddings, ShardedTensor)
                    embeddings = all_gather(embeddings)
                whole_batch_loss(embeddings).backward()
        history.append(copy.deepcopy(gradients(model)))
        optimizer.step()
        optimizer.zero_grad()
    return history


def reentrant(kind, rank):
    lanes = lanes_of(kind, rank)
    model = DistributedDataParallel(FastDataParallel(Encoder(reentrant=True).to(lanes[0]), lanes))
    model(sample(rank, 4, 4)).sum().backward()


JOINS = {
    "rows": (lambda rank: sample(rank, 3 + rank, 2), 0),
    "last axis, transposed": (lambda rank: sample(rank, 5 - 4 * rank, 2, 3).permute(2, 1, 0), -1),
    "first rank empty": (lambda rank: sample(rank, 2 * rank, 3), 0),
    "all empty": (lambda rank: sample(rank, 0, 3), 0),
    "empty rows": (lambda rank: sample(rank, 1 + rank, 0), 0),
    "bfloat16": (lambda rank: sample(rank, 3 + rank).bfloat16(), 0),
    "complex": (lambda rank: torch.view_as_complex(sample(rank, 1 + rank, 3, 2)).conj(), 0),
    "int16": (lambda rank: sample(rank, 2, 1 + rank).mul(100).short(), 1),
    "bool": (lambda rank: sample(rank, 3 + rank) > 0, 0),
}


def derivatives(pieces, whole, ranks):
    """Each rank has its own loss. The first and second derivatives of their sum."""
    if not whole.requires_grad:
        return []
    loss = sum((whole * (rank + 1)).abs().square().sum() for rank in ranks)
    first = torch.autograd.grad(loss, pieces, create_graph=True)
    second = torch.autograd.grad(sum(gradient.abs().square().sum() for gradient in first), pieces)
    return [[gradient.detach().cpu() for gradient in both] for both in zip(first, second, strict=True)]


def leaf(tensor):
    return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())


def join(kind, rank, name):
    make, dim = JOINS[name]
    own = leaf(make(rank).to(lanes_of(kind, rank)[0]))
    whole = all_gather(own, dim)
    assert whole.device == own.device
    return whole.detach().cpu(), derivatives([own], whole, [rank])


# What rank 1 passes where rank 0 passes ones(2, 3), and the error that each of them gets.
MISTAKES = {
    "shape": ((torch.ones(2, 4),), [r"ValueError.*shape \[2, 3\] on rank 0 but \[2, 4\] on rank 1"] * 2),
    "more axes": ((torch.ones(2, 3, 1),), ["ValueError.*shape"] * 2),
    "fewer axes": ((torch.ones(6),), ["ValueError.*shape"] * 2),
    "dtype": ((torch.ones(2, 3).int(),), ["ValueError.*torch.float32 on rank 0 but torch.int32"] * 2),
    "dim": ((torch.ones(2, 3), 1), ["ValueError.*dim 0 on rank 0 but 1"] * 2),
    "gradient": ((torch.ones(2, 3, requires_grad=True),), ["ValueError.*requires_grad False on rank 0"] * 2),
    "no tensor": (([1.0],), ["RuntimeError.*Rank 1.*not a list", "TypeError.*not a list"]),
    "no such axis": ((torch.ones(2, 3), 2), ["RuntimeError.*Rank 1.*no axis 2", "ValueError.*no axis 2"]),
    "long dim": ((torch.ones(2, 3), '"é\\' * 999), ["RuntimeError.*Rank 1.*dim must", "TypeError.*dim must"]),
    "sparse": ((torch.ones(2, 3).to_sparse(),), ["RuntimeError.*Rank 1.*sparse", "TypeError.*sparse"]),
}


def mistake(rank, name):
    all_gather(*(MISTAKES[name][0] if rank else (torch.ones(2, 3),)))


def subgroup(rank):
    return all_gather(torch.ones(2) * rank, group=dist.new_group([1]))


def run_rank(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=dt.timedelta(minutes=4))
    results = {}

    def record(key, scenario, *args):
        with vgpu.trace() if machine.KIND == "virtual" else contextlib.nullcontext() as trace:
            try:
                results[key] = scenario(*args)
            except Exception as error:  # noqa: BLE001 - the test decides whether it was due
                results[key] = f"{type(error).__name__}: {error}"
        if trace is not None and trace.races:
            results[key] = f"races: {trace.races}"

    for name in MISTAKES:  # first, since the group must work after them
        record(("mistake", name), mistake, rank, name)
    record("subgroup", subgroup, rank)
    for kind in ["cpu"] if machine.KIND == "cpu" else ["cpu", "cuda"]:
        for name in JOINS:
            record(("join", kind, name), join, kind, rank, name)
        for name in TRAININGS:
            record(("train", kind, name), train, kind, rank, name)
        record(("reentrant", kind), reentrant, kind, rank)
    pending = all_gather(torch.ones(2, requires_grad=True))
    store.set(f"done {rank}", "")
    store.wait(["done 0", "done 1"])  # rank 1 could leave a barrier, and die, while rank 0 is still in it
    if rank == 0:
        record("death in backward", pending.sum().backward)
        record("death", all_gather, torch.ones(2))
    torch.save(results, folder / f"{rank}.pt")
    os._exit(0)  # for rank 1, this is the death: it says no goodbye


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.test_distributed", str(folder)]
    processes = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=ENVIRONMENT) for rank in range(2)]
    try:
        # Shorter than the group's timeout, so a rank that only waited would fail here.
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def values(ranks, *key):
    results = [results[key] for results in ranks]
    assert not [result for result in results if isinstance(result, str)]
    return results


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TRAININGS)
def test_two_processes_of_two_lanes_give_one_process_gradients(ranks, kind, name):
    assert_close(values(ranks, "train", kind, name), [train(kind, None, name)] * 2, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_reentrant_checkpoint_inside_ddp_is_refused(ranks, kind):
    for results in ranks:
        assert re.search("RuntimeError.*use_reentrant=False", results["reentrant", kind], re.DOTALL)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", JOINS)
def test_values_and_derivatives(ranks, kind, name):
    make, dim = JOINS[name]
    pieces = [leaf(make(rank)) for rank in range(2)]
    whole = torch.cat(pieces, dim)
    expected = derivatives(pieces, whole, range(2))
    for rank, (joined, own) in enumerate(values(ranks, "join", kind, name)):
        assert_close(joined, whole, rtol=0, atol=0)
        assert_close(own, expected[rank : rank + 1])


@pytest.mark.parametrize("name", MISTAKES)
def test_one_ranks_mistake_is_an_error_on_both(ranks, name):
    for results, pattern in zip(ranks, MISTAKES[name][1], strict=True):
        assert re.match(pattern, results["mistake", name])


@pytest.mark.parametrize("when", ["death", "death in backward"])
def test_dead_rank_is_an_error_on_the_other(ranks, when):
    assert "another rank has died" in ranks[0][when]


def test_subgroup(ranks):
    assert "Rank 0 is not in group" in ranks[0]["subgroup"]
    assert ranks[1]["subgroup"].tolist() == [1, 1]


def test_without_a_process_group():
    tensor = torch.ones(2, 3)
    assert all_gather(tensor, -1) is tensor
    with pytest.raises(ValueError, match=r"pass tensor\[None\]"):
        all_gather(torch.ones(()))


needs_nccl = pytest.mark.skipif(machine.KIND != "real" or not dist.is_nccl_available(), reason="needs real GPUs")


@pytest.mark.parametrize("library", ["gloo", pytest.param("nccl", marks=needs_nccl)])
def test_group_of_one_takes_tensors_from_any_device(library, monkeypatch):
    if "GLOO_SOCKET_IFNAME" in ENVIRONMENT:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", ENVIRONMENT["GLOO_SOCKET_IFNAME"])
    dist.init_process_group(library, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for device in ("cpu", machine.lanes(1)[0]):
            own = sample(0, 3, 2).to(device).requires_grad_()
            whole = all_gather(own, 1)
            whole.square().sum().backward()
            assert_close((whole, own.grad), (own, 2 * own))
    finally:
        dist.destroy_process_group()


def test_call_from_a_lane_is_refused():
    class Gathering(nn.Module):
        def forward(self, x):
            return all_gather(x)

    with pytest.raises(RuntimeError, match="on the wrapper's output"):
        FastDataParallel(Gathering(), machine.lanes(2))(torch.ones(4))


def test_example_under_torchrun(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]  # it takes a free port, and holds it
    command += [f"--log-dir={tmp_path}", "--redirects=1", "-m"]
    if machine.KIND == "virtual":
        command += ["tests.vgpu", "--devices=2", "-m"]
    subprocess.run([*command, several_machines.__name__], cwd=ROOT, env=ENVIRONMENT, check=True, timeout=200)

    encoder, expected = several_machines.make_encoder(), []
    pairs = torch.cat([several_machines.load_pairs(rank) for rank in range(2)])
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)
    for _ in range(5):
        loss = several_machines.contrastive_loss(encoder(pairs))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    printed = [re.search(r"losses \[(.*)\]", log.read_text())[1] for log in tmp_path.rglob("stdout.log")]
    assert_close([[float(loss) for loss in line.split(",")] for line in printed], [expected] * 2, rtol=1e-5, atol=0)


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), Path(sys.argv[1]))
