"""Systems that pin little memory, spill past a full card, or report peers that cannot be enabled."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import dpfast
from tests import vgpu
from tests.call.test_balance import MIB, fits, hungry, leave_free
from tests.machine import lanes
from tests.oracle import wrap

pytestmark = pytest.mark.virtual

# Torch keeps what it has pinned, and which peers it has enabled, until the process ends.
SCRIPT = """
import sys, torch
from tests import vgpu
from tests.oracle import assert_same_step, mlp, pair, randn

torch.ones(1, device=0).bool().item(), torch.ones(1, device=0).long().item()  # torch pins a word for each
torch.manual_seed(0)
vgpu.set_pinnable(pinned := vgpu.pinned_bytes())
vgpu.set_peer_access(sys.argv[1])
for peer_access in (True, False):
    model, bare = pair(mlp(512, norm=True), sync_batchnorm=True, peer_access=peer_access)
    bare.register_forward_pre_hook(lambda _, args: args[0].cuda())
    for x in (randn(9, 512), randn(9, 512).cpu().requires_grad_(), randn(260, 512).cpu()):
        assert_same_step(model, bare, x)
    assert model.report().route == "host"
assert vgpu.pinned_bytes() == pinned
"""


@pytest.mark.long
@pytest.mark.parametrize("peers", ["unmappable", "unsupported"])
def test_training_with_no_pinned_memory_and_peers_that_cannot_be_enabled(tmp_path, peers):
    (tmp_path / "train.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "-m", "tests.vgpu", tmp_path / "train.py", peers], check=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_large_batch_is_uploaded_through_a_ring(backend, dim):
    x, before = torch.arange(4099 * 4501, dtype=torch.int32).view(4099, 4501), vgpu.pinned_bytes()
    vgpu.set_host_ahead()
    with vgpu.trace() as trace:
        pieces = dpfast.scatter(x, lanes(3), dim=dim)
    assert vgpu.pinned_bytes() - before <= 32 * MIB < x.nbytes / 2
    assert (trace.total("bytes host>"), trace.total("pageable_copies")) == (x.nbytes, 0)
    assert torch.equal(torch.cat([piece.cpu() for piece in pieces], dim), x)


@pytest.mark.without_rules("cublas")
def test_memory_takes_rows_from_a_card_that_spills():
    module = hungry(wasted=6 * MIB)
    leave_free(200 * MIB, 150 * MIB)
    sizes = [torch.cuda.mem_get_info(device)[1] for device in range(2)]
    vgpu.set_memory(sizes, spills=True)
    model, spills = wrap(module, 2, balance="memory"), []
    for _ in range(5):
        assert fits(model, 48)
        spills.append(torch.cuda.memory_reserved(1) > sizes[1])
    assert spills[0]
    assert spills[-2:] == [False, False]
    assert_close(model.report().rows[1], 13, atol=6, rtol=0)
